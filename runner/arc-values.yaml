# Values for the gha-runner-scale-set chart of Actions Runner Controller.
#
#   helm install gpu --namespace arc-runners --values runner/arc-values.yaml \
#     oci://ghcr.io/actions/actions-runner-controller-charts/gha-runner-scale-set
#
# Install one release for each GPU count.
githubConfigUrl: https://github.com/ORG/REPO
# A secret made beforehand. The controller reads it; runner pods get only a just-in-time config.
githubConfigSecret: github-app
# A scale set has its name and these labels, and no others. They are what `plan` asks for by default.
scaleSetLabels: [self-hosted, gpu]
minRunners: 0
maxRunners: 2

# There is no containerMode: a nested container may not get the pod's GPUs. The pod is the sandbox, so
# leave `container` out of acceptance.yml.
template:
  spec:
    automountServiceAccountToken: false
    securityContext:
      runAsNonRoot: true
      runAsUser: 1001
      fsGroup: 1001
      fsGroupChangePolicy: OnRootMismatch
    tolerations:
      - key: nvidia.com/gpu
        operator: Exists
        effect: NoSchedule
    containers:
      - name: runner
        # Built from the Containerfile beside this file, on GitHub's runner image.
        image: REGISTRY/train-acceptance-runner@sha256:DIGEST
        command: [/home/runner/run.sh]
        env:
          - {name: TRAIN_ACCEPTANCE_CACHE, value: /cache/train-acceptance}
          - {name: HF_HOME, value: /cache/huggingface}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
        resources:
          limits:
            nvidia.com/gpu: 2
        volumeMounts:
          - {name: shared-memory, mountPath: /dev/shm}
          - {name: cache, mountPath: /cache}
    volumes:
      - name: shared-memory
        emptyDir: {medium: Memory, sizeLimit: 16Gi}
      # Its file system must support flock.
      - name: cache
        persistentVolumeClaim: {claimName: train-acceptance-cache}
