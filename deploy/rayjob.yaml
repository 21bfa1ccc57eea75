# A search on Kubernetes with KubeRay:  kubectl apply -f deploy/rayjob.yaml
# It needs KubeRay 1.5.1 or later, the image from deploy/Dockerfile in your registry, and two service accounts
# that may use your bucket and no other: by EKS Pod Identity, or by GKE's Workload Identity with gs:// addresses.
# They are two because KubeRay lets the head's account manage pods, for the autoscaler.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: cdcls-paper
spec:
  entrypoint: >-
    cdcls search paper --out s3://REPLACE_WITH_BUCKET/runs/paper
    --set resources.gpus=1 --set resources.cpus=4 --set resources.autoscale=true
  shutdownAfterJobFinishes: true
  backoffLimit: 3  # a new attempt resumes the study
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # Ray does not start without a token, and this has KubeRay make one
    enableInTreeAutoscaling: true
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          serviceAccountName: cdcls-head
          containers:
            - name: head
              image: &image REPLACE_WITH_YOUR_REGISTRY/cdcls:REPLACE_WITH_YOUR_TAG
              env: [{name: CDCLS_DATA, value: s3://REPLACE_WITH_BUCKET/data}]
              resources:
                requests: {ephemeral-storage: 100Gi}  # a copy of the datasets, the backbone, and Ray's logs
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: cdcls-worker
            containers:
              - name: worker
                image: *image
                resources:
                  requests: {ephemeral-storage: 120Gi}  # the datasets, and this study's 29 GB of pixels
                  limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
