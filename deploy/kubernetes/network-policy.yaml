# Only the cluster's own pods, the job and the operator may reach the scheduler, its dashboard and the workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: cubesep
spec:
  podSelector:
    matchLabels: {dask.org/cluster-name: cubesep}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {dask.org/cluster-name: cubesep}
        - podSelector:
            matchLabels: {app.kubernetes.io/name: cubesep-client}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: dask-operator}
          podSelector:
            matchLabels: {app.kubernetes.io/name: dask-kubernetes-operator}
