feature_input_hook: hook_resid_mid
feature_output_hook: hook_mlp_out
model_kind: cross_layer_transcoder
model_name: tiny-llama
