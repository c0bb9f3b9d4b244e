# One pod under KubeRay. The job saves when its pod is evicted, and goes on in a new one.
# Name your image (docker/Dockerfile) and your volume, which holds the prompts, then: kubectl apply -f rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: slime
spec:
  entrypoint: >-
    python /opt/slime/train.py --hf-checkpoint Qwen/Qwen3-4B --colocate --actor-num-gpus-per-node 8
    --prompt-data /data/prompts.jsonl --input-key prompt --label-key label --apply-chat-template --rm-type math
    --num-rollout 1000 --rollout-batch-size 32 --n-samples-per-prompt 8 --rollout-max-response-len 4096
    --lr 1e-6 --use-dynamic-batch-size --max-tokens-per-gpu 9216
    --run-dir /data/run --load /data/ckpt --save /data/ckpt --save-interval 20 --keep-checkpoints 2
    --use-fault-tolerance --preemption-grace-seconds 600
  backoffLimit: 10 # each retry gets a new cluster, and the same command line resumes
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          terminationGracePeriodSeconds: 660
          containers:
            - name: ray-head
              image: slime:latest
              resources:
                limits:
                  nvidia.com/gpu: 8
              lifecycle:
                # Kubernetes signals only the container's first process, which is Ray's, and the trainers would end
                # with that. So this signals the driver, whose id is in the lock of --save, and waits for it.
                preStop:
                  exec:
                    command:
                      - bash
                      - -c
                      - |
                        read -r _ driver _ < /data/ckpt/.slime.lock
                        kill -TERM "$driver"
                        while [ -e /data/ckpt/.slime.lock ] && kill -0 "$driver"; do sleep 1; done
              volumeMounts:
                - { name: data, mountPath: /data }
                - { name: shared-memory, mountPath: /dev/shm }
          volumes:
            - name: data
              persistentVolumeClaim: { claimName: slime }
            - name: shared-memory
              emptyDir: { medium: Memory }
