# This has not been tried on a cluster. Push the image to your registry, name it below, and then:
#   kubectl create secret generic lockstep --from-literal=api-key="$(openssl rand -hex 24)"
#   kubectl apply -f docker/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lockstep
spec:
  replicas: 1
  selector:
    matchLabels: {app: lockstep}
  template:
    metadata:
      labels: {app: lockstep}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 40 # longer than preStop and --shutdown-timeout together
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: lockstep
          image: lockstep:cpu # for GPUs, lockstep:cuda and a limit of nvidia.com/gpu
          args: [HuggingFaceTB/SmolLM2-135M-Instruct]
          env:
            - name: LOCKSTEP_API_KEY
              valueFrom:
                secretKeyRef: {name: lockstep, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {cpu: "4", memory: 8Gi}
          # /livez answers while the model downloads, so this waits only for Python to start.
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            preStop: # traffic still comes until every node has heard that the pod is ending
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /home/lockstep/.cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: cache # use a PersistentVolumeClaim to download the model only once
          emptyDir: {}
        - name: shm # parallel workers talk through shared memory
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: lockstep
spec:
  selector: {app: lockstep}
  ports:
    - {name: http, port: 8000, targetPort: http}
