# A cluster for the Dask operator. It needs the secrets cubesep-tls and cubesep-s3; see docs/deploy.md.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: cubesep
spec:
  scheduler:
    spec:
      automountServiceAccountToken: false
      securityContext: &pod-security
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      volumes: &volumes
        - name: tls
          secret: {secretName: cubesep-tls}
      containers:
        - name: scheduler
          image: &image registry.example/cubesep:0.1.0
          args: [dask, scheduler, --protocol, tls, --port, "8786", --dashboard-address, ":8787"]
          env:
            - &tls {name: DASK_CONFIG, value: /opt/cubesep/tls.yaml}
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          readinessProbe:
            httpGet: {port: http-dashboard, path: /health}
          resources:
            requests: {cpu: "1", memory: 4Gi}
          securityContext: &container-security
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: &mounts
            - {name: tls, mountPath: /run/tls, readOnly: true}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: cubesep
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
        - {name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP}
  worker:
    replicas: 8
    spec:
      automountServiceAccountToken: false
      securityContext: *pod-security
      volumes: *volumes
      containers:
        - name: worker
          image: *image
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "1", --no-dashboard, --dashboard-address, "127.0.0.1:0"]
          env:
            - *tls
            # In place of the operator's, which is tcp://.
            - {name: DASK_SCHEDULER_ADDRESS, value: "tls://cubesep-scheduler:8786"}
            - {name: DUCC0_NUM_THREADS, value: "1"}
          envFrom:
            - secretRef: {name: cubesep-s3}
          resources:
            requests: {cpu: "1", memory: 8Gi}
            limits: {memory: 8Gi}
          securityContext: *container-security
          volumeMounts: *mounts
