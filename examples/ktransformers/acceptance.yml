# Several wheels that are released together: ktransformers, kt-kernel and the forks that it depends on.
# Put them all in dist/. This config has not been run: it needs GPUs, and AVX-512 or AMX.
environment:
  python: "3.11"
  install: ["ktransformers[sft]", kt-kernel, transformers-kt, accelerate-kt, llamafactory-kt]
  # The sft extra leaves torchaudio free, and the newest one does not load beside its torch.
  requirements: [torchaudio==2.9.1]
  replaces: {transformers: transformers-kt, accelerate: accelerate-kt}
  imports: [kt_kernel]

publish:
  # The cases install one Python's build of kt-kernel, and do not serve.
  untested: ["kt_kernel-*-cp312-*", "sglang_kt-*"]

cases:
  qwen3-30b:
    recipe: llamafactory
    model: Qwen/Qwen3-30B-A3B # The host settings can map it to a folder.
    ranks: 1
    depth: standard
    accelerate: fsdp2.yaml
    args: &kt
      use_kt: true
      kt_config: {kt_backend: AMXBF16, kt_expert_weight_format: bf16}
      bf16: true
      template: qwen3_nothink
    exercises: [kt_kernel]
    needs: {gpu-memory: 20GiB, host-memory: 128GiB}
    timeout: 2h
    runs-on: [self-hosted, gpu]

  deepseek-v3.1:
    recipe: llamafactory
    model: deepseek-ai/DeepSeek-V3.1 # Map it to a bf16 copy: the hub's is in fp8.
    ranks: 8
    depth: smoke # One step takes minutes.
    accelerate: fsdp2.yaml
    args: {<<: *kt, template: deepseek3, trust_remote_code: true}
    exercises: [kt_kernel]
    needs: {gpu-memory: 20GiB, host-memory: 1400GiB}
    exclusive: true
    timeout: 4h
    stall: 1h
    runs-on: [self-hosted, gpu]
