apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: hipserve
spec:
  serviceName: replicas
  replicas: 2
  podManagementPolicy: Parallel
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      enableServiceLinks: false # they would set HIPSERVE_PORT=tcp://..., which stops the start
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40 # more than preStop and --shutdown-timeout together
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        supplementalGroups: [44] # the nodes' group of /dev/kfd and /dev/dri: stat -c %g /dev/kfd
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # else each mount lets the group write to the cache, which is refused
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: hipserve
          image: hipserve
          ports: [{name: http, containerPort: 8000}]
          env:
            - name: HIPSERVE_TOKEN
              valueFrom:
                secretKeyRef: {name: hipserve, key: token}
            # The defaults of these two follow the node's size, not the container's.
            - {name: HIPSERVE_COMPILERS, value: "4"}
            - {name: HIPSERVE_SHARED_MEMORY_BYTES, value: 4GiB}
          resources:
            requests: {cpu: "4", memory: 24Gi}
            limits: {amd.com/gpu: 1, memory: 24Gi}
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]} # until every node has stopped sending it new connections
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/hipserve}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 8Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: hipserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: hipserve}
