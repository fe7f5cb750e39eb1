apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tensorops-resident
spec:
  serviceName: tensorops-resident
  replicas: 1 # Each further pod would have tensors of its own. For more, see ../replicas.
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
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # Otherwise every mount opens the service's files to the group.
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: tensorops
          image: tensorops
          ports:
            - { name: http, containerPort: 8000 }
          envFrom:
            - secretRef: { name: tensorops, optional: true }
          env:
            - { name: TENSOROPS_KEYS_FILE, value: /keys/keys.json }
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
            httpGet: { path: "/readyz?exclude=jobs", port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          securityContext: { readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
            - { name: keys, mountPath: /keys, readOnly: true }
      volumes:
        - { name: keys, secret: { secretName: tensorops-keys } }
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
