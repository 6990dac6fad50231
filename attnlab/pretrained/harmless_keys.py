"""The keys of a model's files that change no token id, no logit and no greedy choice.

An import refuses any other key that it has not read. An export keeps these as they were.
"""

GENERATION = {
    # Where the file came from
    *("_from_model_config", "transformers_version", "_commit_hash"),
    # Attnlab pads on its own, and takes the start token from config.json.
    *("pad_token_id", "bos_token_id"),
    # Speed, memory, and what a call returns
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "compile_config"),
    *("disable_compile", "low_memory", "prefill_chunk_size", "remove_invalid_values"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "num_return_sequences", "renormalize_logits"),
    # When to give up on an output. Search has limits of its own, and marks what it cuts.
    *("max_length", "max_new_tokens", "max_time", "early_stopping"),
    # How to sample. Attnlab samples only when a command asks for it, and then as the flags say.
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p"),
    *("epsilon_cutoff", "eta_cutoff"),
}

MODEL = {
    *GENERATION,  # older models keep these in config.json
    # Where the file came from, and notes for other programs
    *("_name_or_path", "transformers.js_config"),
    *("is_llama_config", "unsloth_version", "unsloth_fixed", "finetuning_task"),
    *("task_specific_params", "prefix"),
    # Number formats, speed, memory, and what a call returns
    *("dtype", "torch_dtype", "use_bfloat16", "reorder_and_upcast_attn", "pretraining_tp"),
    *("attn_implementation", "_attn_implementation", "_attn_implementation_autoset"),
    *("gradient_checkpointing", "chunk_size_feed_forward", "torchscript", "tf_legacy_loss"),
    *("output_past", "return_dict"),
    # The weights before training
    *("initializer_range", "initializer_factor"),
    # Heads for classification, which the imported architectures lack
    *("id2label", "label2id", "num_labels", "_num_labels", "problem_type", "classifier_dropout"),
    *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"),
    *("summary_first_dropout", "sep_token_id"),
    # transformers no longer reads these.
    *("n_ctx", "n_special", "predict_special_tokens", "unk_token_id"),
}

MAMBA2 = {
    # The weights before training, a number format and a speed
    *("time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual"),
    *("residual_in_fp32", "chunk_size"),
    # transformers computes these anew, or does not read them.
    *("time_step_rank", "intermediate_size", "norm_before_gate"),
}

TOKENIZER = {
    # Where the file came from
    *("name_or_path", "special_tokens_map_file", "tokenizer_file", "vocab_file", "merges_file"),
    *("backend", "is_local", "local_files_only", "from_slow", "use_fast", "vocab_size"),
    # Padding and truncation. Attnlab pads on its own, and never cuts a text unasked.
    *("model_max_length", "max_len", "max_length", "stride", "model_input_names"),
    *("padding_side", "pad_to_multiple_of", "pad_token_type_id"),
    *("truncation_side", "truncation_strategy"),
    # Chats. A prompt is read as it is given.
    *("chat_template", "use_default_system_prompt"),
    # Tidying of decoded text, and offsets into the text
    *("clean_up_tokenization_spaces", "spaces_between_special_tokens", "errors", "trim_offsets"),
    # transformers takes these from tokenizer.json, whatever the config says.
    *("add_bos_token", "add_eos_token"),
}
