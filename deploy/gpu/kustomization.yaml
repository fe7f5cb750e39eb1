# kubectl apply -k deploy/gpu
#
# deploy/kubernetes with the GPU image, and one GPU for each pod. The cluster needs NVIDIA's device plugin.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../kubernetes]
images:
  - name: tensorops
    newName: tensorops-gpu
patches:
  - target: { kind: "Deployment|StatefulSet" }
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu
        value: 1
      - op: add
        path: /spec/template/spec/tolerations
        value: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
