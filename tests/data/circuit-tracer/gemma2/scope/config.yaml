feature_input_hook: ln2.hook_normalized
feature_output_hook: hook_mlp_out
model_kind: transcoder_set
model_name: tiny-gemma2
transcoders:
- params_0.npz
- params_1.npz
- params_2.npz
