# Dask's settings for a cluster that only the holders of its key can join. DASK_CONFIG names this file.
distributed:
  comm:
    require-encryption: true
    tls:
      ca-file: /run/tls/tls.crt
      scheduler: &identity
        cert: /run/tls/tls.crt
        key: /run/tls/tls.key
      worker: *identity
      client: *identity
