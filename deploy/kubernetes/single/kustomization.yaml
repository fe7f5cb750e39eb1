# One node, which keeps everything on its volume.
#
# tensorops keys add NAME --namespace NS --keys-file keys.json
# kubectl create secret generic tensorops-keys --from-file=keys.json
# kubectl apply -k deploy/kubernetes/single
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [node.yaml]
images:
  - name: tensorops
    newTag: 0.1.0
