apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tensorops-resident
spec:
  serviceName: tensorops-resident
  replicas: 1 # With more, address each pod by its name: each has tensors of its own.
  selector:
    matchLabels: { app.kubernetes.io/name: tensorops-resident }
  template:
    metadata:
      labels: { app.kubernetes.io/name: tensorops-resident }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: { type: RuntimeDefault } }
      containers: [] # The kustomization copies the Deployment's.
      volumes:
        - { name: tmp, emptyDir: {} }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 100Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: tensorops-resident
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: tensorops-resident }
  ports:
    - { name: http, port: 8000 }
