feature_input_hook: ln2.hook_normalized
feature_output_hook: hook_mlp_out
model_kind: transcoder_set
model_name: tiny-gemma2
