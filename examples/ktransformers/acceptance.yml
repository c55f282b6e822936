# Several wheels that are released together: ktransformers, kt-kernel and the forks that it depends on.
# Put them all in dist/. KT's bf16 kernels need a CPU with AVX512-BF16 or AMX.
# docs/ktransformers.md says how this config has been run.
environment:
  python: "3.11"
  install: ["ktransformers[sft]", kt-kernel, transformers-kt, accelerate-kt, llamafactory-kt]
  # The sft extra leaves these free, and the newest ones do not load beside its torch.
  requirements: [torchaudio==2.9.1, torchvision==0.24.1]
  replaces: {transformers: transformers-kt, accelerate: accelerate-kt}
  imports: [kt_kernel]

publish:
  # The cases install one Python's build of kt-kernel, and do not serve.
  untested: ["kt_kernel-*-cp312-*", "sglang_kt-*"]

cases:
  # Every check, in minutes, with LoRA on the attention, the router and the experts.
  tiny: &case
    recipe: llamafactory
    model: tiny:qwen3-moe
    ranks: 2
    accelerate: fsdp2.yaml
    args: &args
      use_kt: true
      bf16: true
      kt_config: &kt {kt_backend: AMXBF16, kt_expert_weight_format: bf16, kt_num_threads: 4}
    exercises: [kt_kernel]
    runs-on: [self-hosted, gpu]

  qwen3-30b:
    <<: *case
    model: Qwen/Qwen3-30B-A3B # The host settings can map it to a folder.
    ranks: 1
    depth: standard
    args:
      <<: *args
      template: qwen3_nothink
      # KT's default is one thread. Give it the physical cores that the ranks do not need.
      kt_config: {<<: *kt, kt_num_threads: 32}
    needs: {gpu-memory: 20GiB, host-memory: 128GiB}
    timeout: 2h

  deepseek-v3.1:
    <<: *case
    model: deepseek-ai/DeepSeek-V3.1
    ranks: 8
    depth: smoke # One step takes minutes.
    args:
      <<: *args
      template: deepseek3
      # The hub's files are in FP8, which KT trains on as they are. One thread pool for each NUMA node.
      kt_config:
        kt_backend: FP8
        kt_expert_weight_format: fp8
        kt_num_threads: 96
        kt_tp_enabled: true
        kt_threadpool_count: 2
    needs: {gpu-memory: 20GiB, host-memory: 800GiB}
    exclusive: true
    timeout: 4h
    stall: 1h
