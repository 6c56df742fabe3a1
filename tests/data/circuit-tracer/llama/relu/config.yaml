feature_input_hook: mlp.hook_in
feature_output_hook: mlp.hook_out
model_kind: transcoder_set
model_name: tiny-llama
