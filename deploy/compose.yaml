# SeaweedFS, a Dask scheduler, workers and JupyterLab on one machine. See docs/deploy.md.
#   bash deploy/credentials.sh && docker compose --file deploy/compose.yaml up --build
name: cubesep

x-environment: &environment
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  CUBESEP_STORE: s3://cubesep
  DASK_CONFIG: /opt/cubesep/tls.yaml
  DASK_SCHEDULER_ADDRESS: tls://scheduler:8786

x-cubesep: &cubesep
  image: cubesep:0.1.0
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  environment: *environment

services:
  s3:
    image: chrislusf/seaweedfs:4.18
    # Its master, volume server and filer ask for no credentials, so they stay on the container's own loopback.
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.ip.bind=0.0.0.0 -s3.port=8333 -s3.port.iceberg=0
      -master.telemetry=false -master.volumeSizeLimitMB=30000 -volume.max=1000
    env_file: .secrets/s3.env
    ports: [127.0.0.1:8333:8333]
    volumes: [s3:/data]

  bucket:
    <<: *cubesep
    command: [python, -c, "import s3fs; s3fs.S3FileSystem().makedirs('cubesep', exist_ok=True)"]
    env_file: .secrets/s3.env
    restart: on-failure:10
    depends_on: [s3, scheduler]

  scheduler:
    <<: *cubesep
    pull_policy: build
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: dask scheduler --protocol tls --port 8786 --dashboard-address :8787
    ports: [127.0.0.1:8786:8786, 127.0.0.1:8787:8787]
    volumes: [./.secrets/tls:/run/tls:ro]

  worker:
    <<: *cubesep
    command: dask worker --nthreads 1 --no-dashboard --dashboard-address 127.0.0.1:0
    env_file: .secrets/s3.env
    mem_limit: ${WORKER_MEMORY:-4g}
    scale: ${WORKERS:-2}
    restart: unless-stopped
    volumes: [./.secrets/tls:/run/tls:ro, "${DATA:-./data}:/data:ro"]
    depends_on: [scheduler]

  jupyter:
    <<: *cubesep
    command: jupyter lab --no-browser --ip 0.0.0.0 --port 8888
    env_file: [.secrets/s3.env, .secrets/jupyter.env]
    ports: [127.0.0.1:8888:8888]
    volumes:
      - ./.secrets/tls:/run/tls:ro
      - ${DATA:-./data}:/data:ro
      - work:/home/cubesep/work
    depends_on: [scheduler]

volumes:
  s3:
  work:
