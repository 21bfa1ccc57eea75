# A search on Kubernetes with KubeRay:  kubectl apply -f deploy/rayjob.yaml
# It needs KubeRay 1.5.1 or later, the image from deploy/Dockerfile in your registry, and a ReadWriteMany claim
# `cdcls-shared` in which the image's user (uid 1000, gid 100) may write to runs/.
# If a group of yours owns that folder, give both pods `securityContext: {supplementalGroups: [GID]}`. Do not use
# `fsGroup`: Kubernetes would give every file on the volume to that group, other people's too.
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
          containers:
            - name: head
              image: &image REPLACE_WITH_YOUR_REGISTRY/cdcls:REPLACE_WITH_YOUR_TAG
              resources:
                requests: {ephemeral-storage: 8Gi}  # the downloaded backbone, and Ray's logs
                limits: {cpu: "2", memory: 8Gi}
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
            containers:
              - name: worker
                image: *image
                resources:
                  requests: {ephemeral-storage: 24Gi}  # each pod caches the pixels, 16 GB for this study
                  limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
                volumeMounts: *mounts
            volumes: *volumes
