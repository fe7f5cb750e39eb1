# kubectl apply -k deploy/gpu
#
# deploy/kubernetes/single with the GPU image, and one GPU for its pod. The cluster needs NVIDIA's device plugin.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../kubernetes/single]
images:
  - name: tensorops
    newName: tensorops-gpu
patches:
  - target: { kind: StatefulSet }
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu
        value: 1
      - op: add
        path: /spec/template/spec/tolerations
        value: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
