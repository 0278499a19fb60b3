# The least that the account of a Tuner or Trainer step needs. Replicas need no permission at all.
#   kubectl --namespace NAMESPACE apply -f role.yaml
#   kubectl --namespace NAMESPACE create rolebinding tfx-flock --role tfx-flock --serviceaccount NAMESPACE:ACCOUNT
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tfx-flock
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, list, delete]
  # Deleting the Job deletes its Service.
  - apiGroups: [""]
    resources: [services]
    verbs: [create]
  # To find the step's own pod, and to say why a job cannot start.
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [list]
  # Only for Kubernetes(kind="TFJob").
  - apiGroups: [kubeflow.org]
    resources: [tfjobs]
    verbs: [create, list, delete]
