apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensorops-worker
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: tensorops-worker }
  template:
    metadata:
      labels: { app.kubernetes.io/name: tensorops-worker }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: tensorops
          image: tensorops
          args: [worker]
          envFrom:
            - secretRef: { name: tensorops }
          env:
            - { name: TENSOROPS_SHARED_STORE, value: "true" }
            - { name: TENSOROPS_DASK_SCHEDULER, value: "tcp://tensorops-dask:8786" }
          resources:
            requests: { cpu: "2", memory: 4Gi }
            limits: { cpu: "2", memory: 4Gi }
          securityContext: { readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: data, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensorops-dask
spec:
  replicas: 1
  selector:
    matchLabels: { app.kubernetes.io/name: tensorops-dask }
  template:
    metadata:
      labels: { app.kubernetes.io/name: tensorops-dask }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: tensorops
          image: tensorops
          command: [dask, scheduler, --no-dashboard]
          envFrom:
            - secretRef: { name: tensorops }
          resources:
            requests: { cpu: "1", memory: 2Gi }
            limits: { cpu: "1", memory: 2Gi }
          securityContext: { readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: data, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensorops-dask-worker
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: tensorops-dask-worker }
  template:
    metadata:
      labels: { app.kubernetes.io/name: tensorops-dask-worker }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: tensorops
          image: tensorops
          command: [dask, worker, "tcp://tensorops-dask:8786", --no-dashboard]
          envFrom:
            - secretRef: { name: tensorops }
          resources:
            requests: { cpu: "2", memory: 4Gi }
            limits: { cpu: "2", memory: 4Gi }
          securityContext: { readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: data, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: tensorops-dask
spec:
  selector: { app.kubernetes.io/name: tensorops-dask }
  ports:
    - { name: scheduler, port: 8786 }
---
# Dask runs whatever it is sent, so only its own pods and the job workers may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tensorops-dask
spec:
  podSelector:
    matchExpressions:
      - { key: app.kubernetes.io/name, operator: In, values: [tensorops-dask, tensorops-dask-worker] }
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - { key: app.kubernetes.io/name, operator: In, values: [tensorops-worker, tensorops-dask, tensorops-dask-worker] }
