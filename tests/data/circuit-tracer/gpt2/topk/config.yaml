activation: topk
feature_input_hook: ln2.hook_normalized
feature_output_hook: hook_mlp_out
k: 6
model_kind: transcoder_set
model_name: tiny-gpt2
