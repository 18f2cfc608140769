# Runs the recipe of the ConfigMap cubesep-recipe on the cluster. Each retry resumes where the last one ended.
apiVersion: batch/v1
kind: Job
metadata:
  name: cubesep-run
spec:
  backoffLimit: 6
  template:
    metadata:
      labels: {app.kubernetes.io/name: cubesep-client}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - name: recipe
          configMap: {name: cubesep-recipe}
        - name: tls
          secret: {secretName: cubesep-tls}
      containers:
        - name: run
          image: registry.example/cubesep:0.1.0
          args: [cubesep, run, /recipe/recipe.yaml, --scheduler, "tls://cubesep-scheduler:8786"]
          env:
            - {name: DASK_CONFIG, value: /opt/cubesep/tls.yaml}
          envFrom:
            - secretRef: {name: cubesep-s3}
          resources:
            requests: {cpu: "1", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: recipe, mountPath: /recipe, readOnly: true}
            - {name: tls, mountPath: /run/tls, readOnly: true}
