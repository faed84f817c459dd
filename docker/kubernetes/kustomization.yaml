apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: hipserve
resources: [namespace.yaml, services.yaml, replicas.yaml]
labels:
  - pairs: {app.kubernetes.io/name: hipserve}
    includeSelectors: true
images:
  - name: hipserve
    newName: hipserve # where you pushed the image
    newTag: rocm
