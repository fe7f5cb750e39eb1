# Replicas, job workers and Dask. They keep everything in your PostgreSQL and S3, so any pod may answer any call.
#
# tensorops keys add NAME --namespace NS --keys-file keys.json
# kubectl create secret generic tensorops-keys --from-file=keys.json
# kubectl create secret generic tensorops --from-literal=TENSOROPS_DATABASE_URL=postgresql://... \
#     --from-literal=TENSOROPS_OBJECT_STORE=s3://... --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
# kubectl apply -k deploy/kubernetes/replicas
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [servers.yaml, workers.yaml]
images:
  - name: tensorops
    newTag: 0.1.0
