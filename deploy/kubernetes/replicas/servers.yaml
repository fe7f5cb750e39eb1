apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensorops
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: tensorops }
  template:
    metadata:
      labels: { app.kubernetes.io/name: tensorops }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      # Kubernetes would otherwise set TENSOROPS_PORT, for the Service of that name, to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: tensorops
          image: tensorops
          ports:
            - { name: http, containerPort: 8000 }
          envFrom:
            - secretRef: { name: tensorops }
          env:
            - { name: TENSOROPS_SHARED_STORE, value: "true" }
            - { name: TENSOROPS_DASK_SCHEDULER, value: "tcp://tensorops-dask:8786" }
            - { name: TENSOROPS_KEYS_FILE, value: /keys/keys.json }
            - { name: TENSOROPS_RUN_JOBS, value: "false" }
            - { name: TENSOROPS_DRAIN_DELAY, value: "5" }
          resources:
            requests: { cpu: "2", memory: 6Gi }
            limits: { cpu: "2", memory: 6Gi }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          readinessProbe:
            # Replicas share the database. If it made them unready, its outage would stop every call.
            httpGet: { path: "/readyz?exclude=jobs", port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          securityContext: { readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
            - { name: keys, mountPath: /keys, readOnly: true }
      volumes:
        - { name: data, emptyDir: {} } # only a cache
        - { name: keys, secret: { secretName: tensorops-keys } }
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: tensorops
spec:
  selector: { app.kubernetes.io/name: tensorops }
  ports:
    - { name: http, port: 80, targetPort: http }
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tensorops
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: tensorops }
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource: { name: cpu, target: { type: Utilization, averageUtilization: 60 } }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tensorops
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: tensorops }
