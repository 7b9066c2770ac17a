# All that a board needs of a cluster. Apply it in the namespace that its runs are to use.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: bop
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: bop
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  # kubectl opens a WebSocket with `get`, and newer servers ask for `create` as well.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: bop
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: bop
subjects:
  - kind: ServiceAccount
    name: bop
