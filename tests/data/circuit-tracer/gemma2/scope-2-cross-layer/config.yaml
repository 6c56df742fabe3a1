feature_input_hook: mlp.hook_in
feature_output_hook: hook_mlp_out
model_kind: cross_layer_transcoder
model_name: tiny-gemma2
transcoders:
- params_0.safetensors
- params_1.safetensors
- params_2.safetensors
