# A search on Kubernetes with KubeRay:  kubectl apply -f deploy/rayjob.yaml
# It needs KubeRay 1.5.1 or later, the image from deploy/Dockerfile in your registry, and a ReadWriteMany claim
# `cdcls-shared`.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: cdcls-paper
spec:
  entrypoint: >-
    cdcls search paper --out /mnt/shared/runs/paper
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
          securityContext: &security
            fsGroup: 100  # that of the image's user, who could not write to a volume of root's
            fsGroupChangePolicy: OnRootMismatch  # or each new pod would first visit every image
          containers:
            - name: head
              image: &image REPLACE_WITH_YOUR_REGISTRY/cdcls:REPLACE_WITH_YOUR_TAG
              resources: {limits: {cpu: "2", memory: 8Gi}}
              volumeMounts: &mounts
                - {name: shared, mountPath: /mnt/shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: cdcls-shared}
    workerGroupSpecs:
      - groupName: gpu
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            securityContext: *security
            containers:
              - name: worker
                image: *image
                resources: {limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}}
                volumeMounts: *mounts
            volumes: *volumes
