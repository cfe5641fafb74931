"""The other trainers' keys that are not translated: those that are needless here, and those that have no counterpart.

Checked against axolotl 0.19, LLaMA-Factory 0.9.5, TRL 1.21 and transformers 5.27, with the older names that configs
still have.
"""

from megatrain_cli.recipe.foreign.config import KeyTables

MEMORY = "The planner fits the run into memory"
SPEED = "Kernels and compiling are chosen for you"
RANKS = "torchrun starts several GPUs, with the same recipe"
LOADING = "Data is tokenized, cached and packed for you"
LOGGING = "Every step is logged, and output.loggers names the trackers"
UPLOADING = "`megatrain push` uploads the result"
SAVING = "The same command resumes a run, and best/ keeps its best weights"
MODEL_FILES = "The model's own files say this"
UNUSED = "Only for what this run does not do"

_NO_QUANTISING = (
    "megatrain does not quantise the model, so the result would differ. It streams the weights as they were published, "
    "and needs no quantising to fit the GPU"
)
_ONLY_ADAMW = "the optimizer is AdamW, with one rate for all that it trains"
_PLAIN_LORA = "megatrain has plain LoRA, with one rank and PEFT's usual start"
_OTHER_LOSS = "megatrain does not have that loss"
_ONLY_TEXT = "only text is trained"
_SAMPLING = "GRPO samples from the whole distribution here"

# transformers' TrainingArguments, which all three pass on.
TRANSFORMERS = KeyTables(
    needless={
        MEMORY: """
            activation_checkpointing* activation_offloading auto_find_batch_size eval_accumulation_steps
            gradient_checkpointing* low_cpu_mem_usage per_device_eval_batch_size skip_memory_metrics
            torch_empty_cache_steps use_cache
        """,
        SPEED: """
            attn_implementation bf16_full_eval fp16_full_eval fp16_backend fp16_opt_level full_determinism
            half_precision_backend liger_* tf32 torch_compile* use_liger* use_cpu no_cuda
        """,
        RANKS: "accelerator_config average_tokens_across_devices ddp* fsdp* local_rank save_on_each_node",
        LOADING: """
            dataloader_in_order dataloader_multiprocessing_context dataloader_num_workers dataloader_persistent_workers
            dataloader_pin_memory dataloader_prefetch_factor dataset_num_proc group_by_length label_names
            length_column_name overwrite_cache pad_to_multiple_of preprocessing_num_workers remove_unused_columns
        """,
        LOGGING: """
            batch_eval_metrics debug disable_tqdm eval_delay eval_do_concat_batches eval_on_start eval_use_gather_object
            include_for_metrics include_num_input_tokens_seen include_tokens_per_second log_level* log_on_each_node
            logging_* prediction_loss_only project run_name swanlab_* trackio_* use_swanlab wandb_*
        """,
        UPLOADING: "hub_* push_to_hub*",
        SAVING: """
            enable_jit_checkpoint ignore_data_skip load_best_model_at_end overwrite_output_dir
            restore_callback_states_from_checkpoint save_only_model save_safetensors
        """,
        UNUSED: "do_eval do_predict optim_target_modules",
    },
    unsupported={
        "megatrain adds no noise to the embeddings": "neftune_noise_alpha",
        _OTHER_LOSS: "label_smoothing_factor",
        _ONLY_ADAMW: "optim_args",
        "an epoch's last batch is trained even if it is smaller": "dataloader_drop_last",
        "the best evaluation is the one with the lowest loss": "metric_for_best_model=loss|eval_loss greater_is_better",
        _NO_QUANTISING: "load_in_4bit load_in_8bit",
    },
)

AXOLOTL = KeyTables(
    needless={
        MEMORY: """
            chunked_cross_entropy* device device_map embeddings_skip_upcast eval_batch_size gc_collect_steps gc_steps
            experimental_skip_move_to_device gpu_memory_limit layer_offloading lora_on_cpu max_memory ple_cpu_offload
            selective_checkpointing tiled_mlp*
        """,
        SPEED: """
            *_attention cut_cross_entropy deepcompile dsv4_fp4_grouped_mode experts_implementation flash_attn_*
            flash_optimum flex_attn_compile_kwargs fp32_norm* fused_attn_kernel gemma4_hybrid_attn_impl
            llama4_linearized_experts lora_*_kernel peft_autocast_adapter_dtype sdpa_varlen torch_dtype unsloth_*
            use_*_kernels use_kernels use_scattermoe use_sonicmoe vllm
        """,
        RANKS: "expert_parallel_* heads_k_stride ray_run_name resources_per_worker ring_attn_func use_ray",
        LOADING: """
            batch_flattening dataset_keep_in_memory dataset_prepared_path dataset_processes dpo_padding_free
            eval_sample_packing hf_use_auth_token multipack_real_batches num_dataset_shards_to_save pad_to_sequence_len
            pretrain_multipack_* pretraining_sample_concatenation sample_packing_* shuffle_before_merging_datasets
            shuffle_merged_datasets skip_prepare_dataset streaming* strict total_num_tokens total_supervised_tokens
        """,
        LOGGING: """
            bench_* comet_* do_bench_eval do_causal_lm_eval eval_causal_lm_metrics eval_max_new_tokens eval_table_*
            generate_samples generation_* hf_mlflow_log_artifacts include_tkps loss_watchdog_* mlflow_*
            num_generation_samples otel_* profiler_* use_comet use_mlflow use_otel_metrics use_trackio
        """,
        UPLOADING: "push_dataset_to_hub",
        SAVING: "auto_resume_from_checkpoints dynamic_checkpoint save_first_step",
        MODEL_FILES: """
            base_model_ignore_patterns cls_model_config is_*_derived_model lora_fan_in_fan_out
            model_quantization_config* model_type peft_ensure_weight_tying tokenizer_legacy tokenizer_save_jinja_files
            tokenizer_type tokenizer_use_fast tokenizer_use_mistral_common type_of_model
        """,
        "The template's terminators are found, and new or untrained tokens get a sound start": """
            eot_tokens fix_untrained_tokens mean_resizing_embeddings resize_token_embeddings_to_32x
        """,
        "DPO scores its pairs once, and keeps no reference model": """
            dpo_generate_during_eval dpo_use_liger_kernel dpo_use_logits_to_keep precompute_ref_log_probs
        """,
        UNUSED: """
            adam_beta3 adam_epsilon2 bnb_config_kwargs center_rewards_coefficient cpo_alpha dion_* eaft_* fp8_*
            freeze_mm_modules gptq_* gradio_* image_* jagged_restart_anneal_steps jagged_restart_warmup_steps kto_*
            lisa_layers_attribute lisa_step_interval loraplus_lr_embedding lr_div_factor max_prompt_len merge_lora
            merge_method num_labels orpo_alpha peft_layers_pattern pose_* processor_kwargs qgalore_*
            qlora_sharded_model_loading quantization relora_* scaling_softmax_* simpo_gamma torchdistx_path
        """,
    },
    unsupported={
        _NO_QUANTISING: "gptq nvfp4_merge_aware qat quantize_moe_experts use_onebitllms",
        _ONLY_ADAMW: "embedding_lr embedding_lr_scale lisa_n_layers loraplus_lr_ratio lr_groups",
        _PLAIN_LORA: """
            lora_alpha_pattern lora_exclude_modules lora_rank_pattern peft peft_init_lora_weights=true
            peft_layer_replication peft_trainable_token_indices peft_use_dora relora relora_steps
        """,
        _OTHER_LOSS: """
            diffusion dpo_label_smoothing dpo_loss_type=sigmoid dpo_loss_weights=1 dpo_norm_loss dpo_use_weighting ebft
            process_reward_model reward_model rpo_alpha trainer_cls use_eaft
        """,
        "megatrain does not have that schedule": "cosine_constant_lr_ratio jagged_restart_steps lr_quadratic_warmup",
        "megatrain adds no noise to the embeddings": "noisy_embedding_alpha",
        "megatrain does not change the model in that way": """
            added_tokens_overrides llmcompressor model_kwargs overrides_of_model_kwargs rope_scaling s2_attention
            scaling_softmax shrink_embeddings use_pose
        """,
        "the rows are trained as they are, so make that change to the data": """
            dataset_exact_deduplication dataset_shard_idx dataset_shard_num default_system_message min_sample_len
        """,
        "axolotl itself no longer takes it": "max_packed_sequence_len",
        "held-out rows have the same limit as the others": "eval_sequence_len",
        _ONLY_TEXT: "processor_type role_boundaries",
    },
)

LLAMA_FACTORY = KeyTables(
    needless={
        MEMORY: """
            disable_gradient_checkpointing kt_* offload_folder pure_bf16 recompute_granularity upcast_layernorm
            upcast_lmhead_output use_kt use_reentrant_gc use_unsloth_gc
        """,
        SPEED: """
            apply_rope_fusion bias_activation_fusion enable_liger_kernel flash_attn moe_grouped_gemm use_kv_cache
            use_unsloth use_v1_kernels
        """,
        RANKS: """
            master_addr master_port moe_token_dispatcher_type overlap_grad_reduce overlap_param_gather ray_init_kwargs
            ray_run_name ray_storage_path resources_per_worker sequence_parallel use_distributed_optimizer
        """,
        LOADING: """
            buffer_size cache_dir data_shared_file_system ignore_pad_token_for_loss preprocessing_batch_size streaming
        """,
        LOGGING: """
            compute_accuracy enable_torch_profiler eval_on_each_dataset include_effective_tokens_per_second plot_loss
            print_param_status profile_modules profiler_*
        """,
        UPLOADING: "hf_hub_token ms_hub_token om_hub_token",
        MODEL_FILES: "use_fast_tokenizer",
        "New tokens get their rows, from a sound start": "init_special_tokens resize_vocab",
        UNUSED: """
            apollo_* asft_alpha audio_sampling_rate badam_* create_new_adapter crop_to_patches do_sample
            double_quantization eaft_alpha eval_num_beams export_* fp8_* freeze_extra_modules
            freeze_multi_modal_projector freeze_trainable_* freeze_vision_tower galore_* generation_* image_* infer_*
            interleave_probs kto_* length_penalty loraplus_lr_embedding max_length max_new_tokens media_dir
            module_dropout num_beams oft_* pissa_convert pissa_iter ppo_* predict_with_generate quantization_device_map
            quantization_method quantization_type repetition_penalty reward_model* sglang_* simpo_gamma
            skip_special_tokens temperature top_k top_p use_audio_in_video video_* vllm_*
        """,
    },
    unsupported={
        _NO_QUANTISING: "quantization_bit",
        _ONLY_ADAMW: "loraplus_lr_ratio use_adam_mini use_apollo use_badam use_galore use_muon",
        _PLAIN_LORA: "pissa_init use_dora",
        _OTHER_LOSS: """
            dpo_label_smoothing ld_alpha pref_bco_weight pref_ftx pref_loss=sigmoid use_asft_loss use_dft_loss
            use_eaft_loss
        """,
        "the reference is always the model as the run began": "ref_model*",
        "megatrain does not change the model in that way": """
            adapter_folder mixture_of_depths new_special_tokens_config rope_scaling shift_attn split_special_tokens
            use_llama_pro
        """,
        "the sources are joined end to end. A source's `weight` sets its share": "mix_strategy=concat",
        "the chat template alone decides this": "default_system preserve_thinking tool_format",
        "megatrain does not read LLaMA-Factory's cache of tokens": "tokenized_path",
        "its batch is counted in another way, which is not translated": """
            *_model_parallel_size=1 hyper_parallel_args use_hyper_parallel use_mca
        """,
        _ONLY_TEXT: "freeze_language_model",
    },
)

# These also serve for the `trl` section of an axolotl config.
TRL = KeyTables(
    needless={
        MEMORY: "ds3_gather_for_generation",
        SPEED: "cast_lm_head_to_fp32 dtype torch_dtype",
        RANKS: "ignore_bias_buffers",
        LOADING: "dataset_batch_size dataset_kwargs dataset_streaming eval_packing pad_token padding_free streaming",
        LOGGING: """
            generate_during_eval log_completions* log_multimodal log_unique_prompts num_completions_to_print
            num_generations_eval
        """,
        "DPO scores its pairs once, and keeps no reference model": "precompute_ref_* use_logits_to_keep",
        "GRPO samples with the weights that it trains, with no server": """
            cache_implementation reward_num_workers transformers_continuous_batching_config use_transformers_* use_vllm
            vllm_*
        """,
        UNUSED: """
            bnb_4bit_* discopop_tau entropy_coef_* entropy_target f_alpha_divergence_coef max_tool_calling_iterations
            epsilon epsilon_high mask_truncated_completions reward_weights scale_rewards
            ref_model_mixup_alpha ref_model_sync_steps sapo_* use_bnb_nested_quant vespo_*
        """,
    },
    unsupported={
        _PLAIN_LORA: "lora_task_type=causal_lm use_dora",
        _OTHER_LOSS: """
            delta entropy_coef f_divergence_type=reverse_kl importance_sampling_level=token label_smoothing ld_alpha
            loss_weights=1 multi_objective_aggregation=sum_then_normalize off_policy_mask_threshold reference_free
            rpo_alpha top_entropy_quantile=1 use_adaptive_entropy use_weighting
        """,
        "the reference is always the model as the run began": "sync_ref_model",
        _SAMPLING: """
            generation_kwargs min_p repetition_penalty=1 rollout_func top_k=0|-1 top_p=1 vllm_guided_decoding_regex
            vllm_structured_outputs_regex
        """,
        "each completion is trained once; objective.updates samples for several steps at a time": """
            async_prefetch num_iterations=1 replay_buffer_size
        """,
        "a reward is a function here, not a model": "reward_model_name_or_path",
        "a long example loses its end": "truncation_mode=keep_start",
        "the rows are trained as they are, so make that change to the data": "system_prompt",
        "megatrain does not change the model in that way": "model_init_kwargs",
    },
)
