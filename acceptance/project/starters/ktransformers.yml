  # Those that are not among the candidates come from the index.
  requirements: ["ktransformers[sft]", torchaudio==2.9.1, torchvision==0.24.1]
  replaces: {transformers: transformers-kt, accelerate: accelerate-kt}
  imports: [kt_kernel]
cases:
  # KT needs a GPU, and its bf16 kernels a CPU with AVX512-BF16 or AMX.
  moe: &moe
    recipe: llamafactory
    model: tiny:qwen3-moe # or a hub id, or a folder
    ranks: <ranks>
    device: <device>
    depth: full
    accelerate:
      distributed_type: FSDP
      mixed_precision: bf16
      fsdp_config:
        fsdp_version: 2
        fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
        fsdp_cpu_ram_efficient_loading: true
        fsdp_state_dict_type: FULL_STATE_DICT
    args: &args
      use_kt: true
      bf16: true
      kt_config: {kt_backend: AMXBF16, kt_expert_weight_format: bf16, kt_num_threads: 4}
    exercises: [kt_kernel]
  # The same steps, with no accumulation. The two cases must train alike.
  one-batch:
    <<: *moe
    same-as: moe
    depth: standard
    args: {<<: *args, per_device_train_batch_size: 4, gradient_accumulation_steps: 1}
