# Three replicas on one PostgreSQL database. docs/deployment.md has the steps, and says what has been checked.
apiVersion: v1
kind: ConfigMap
metadata:
  name: keepwarm
data:
  keepwarm.toml: |
    state = "postgresql://keepwarm@postgres/keepwarm"
    drain_seconds = 600
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: keepwarm
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: keepwarm}
  template:
    metadata:
      labels: {app: keepwarm}
    spec:
      # Kubernetes would set KEEPWARM_PORT and others after the Service below, and keepwarm reads those as settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 620 # longer than the pause below and drain_seconds together
      containers:
        - name: keepwarm
          image: registry.example.com/keepwarm:0.2.0 # built from the Dockerfile
          env:
            - {name: KEEPWARM_CONFIG, value: /etc/keepwarm/keepwarm.toml}
          envFrom:
            - secretRef: {name: keepwarm} # KEEPWARM_TOKEN and PGPASSWORD
          ports:
            - {name: http, containerPort: 8787}
          # No probe asks /healthz, which would take every replica out while the database is down.
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop: # SIGTERM closes the port, so the Service first gets time to stop sending to this pod.
              exec: {command: [sleep, "10"]}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/keepwarm, readOnly: true}
      volumes:
        - name: settings
          configMap: {name: keepwarm}
---
apiVersion: v1
kind: Service
metadata:
  name: keepwarm
spec:
  selector: {app: keepwarm}
  ports:
    - {name: http, port: 8787, targetPort: http}
