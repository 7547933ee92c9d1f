# All that discovery needs, in one namespace.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: fleet
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: fleet
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: fleet
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: fleet
subjects:
  - kind: ServiceAccount
    name: fleet
