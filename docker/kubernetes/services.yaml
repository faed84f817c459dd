# Any replica that is ready: for requests that carry their tensors.
apiVersion: v1
kind: Service
metadata:
  name: hipserve
spec:
  ports: [{name: http, port: 8000, targetPort: http}]
---
# A stable name for each replica, such as hipserve-0.replicas.hipserve: for jobs that hold buffers.
apiVersion: v1
kind: Service
metadata:
  name: replicas
spec:
  clusterIP: None
  publishNotReadyAddresses: true # a job gets `buffer_lost` after a restart, not a name that does not resolve
  ports: [{name: http, port: 8000, targetPort: http}]
