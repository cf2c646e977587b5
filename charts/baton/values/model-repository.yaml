# A Triton model repository on two CPU workers, beside a language model.
# The images have no PyTorch, so the claim `pt2` holds the repository in `models`, and in `python` what
# `pip install --target python torch==VERSION` makes, with the version that compiled the packages.
pools:
  chat: {}
  pt2:
    model: ""
    replicas: 2
    args: [--model-repository=/pt2/models, --libtorch=/pt2/python/torch/lib]
    volumes:
      - {name: pt2, persistentVolumeClaim: {claimName: pt2, readOnly: true}}
    volumeMounts:
      - {name: pt2, mountPath: /pt2, readOnly: true}
    resources:
      requests: {cpu: "2", memory: 4Gi}
