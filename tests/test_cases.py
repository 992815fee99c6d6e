"""Every notebook in cases/, judged against its marks and its fixed twins."""

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from inplace_magic import last_report
from tests.support import Notebook, without_magic

FOLDER = Path(__file__).parent / "cases"
CASES = sorted(path for path in FOLDER.rglob("*.py") if ".fixed" not in path.name)
# What is right depends on what was meant: no fix, but one of the choices is right.
CHOICES = {
    "a2c_rollout_lists_never_cleared",
    "accuracy_threshold",
    "actnorm_initialised_in_first_forward",
    "adjacency_before_loop_diagonal_zeroed",
    "anchor_penalty_before_loop",
    "architecture_weights_lazily_cached",
    "carlini_wagner_image_built_once",
    "clamp_param_in_expr",
    "ctx_attr_and_saved",
    "curve_fit_rate_transformed_in_earlier_line",
    "cyclegan_history_pool_swaps_into_batch",
    "direction_renormalised_by_rebinding",
    "dqn_target_detach",
    "embedding_before_loop_name_reused",
    "encoder_optimizer_made_later",
    "ensemble_logits_not_reset",
    "expand_loop_bias",
    "fomaml_fast_alias",
    "forwards_precomputed_list",
    "gradient_reversal_view_then_inplace_relu",
    "grid_buffer",
    "initial_state_learned_and_reset_per_document",
    "kernel_matrix_cached_before_loop",
    "l2_norm_not_reset",
    "leaf_inner_loop_maml_clone",
    "leaf_input_shifted_by_float64",
    "leaf_pos_embed_train_step",
    "leaf_residual_one_shot",
    "leaf_train_step_in_loop",
    "learned_initial_state_set_once",
    "link_prediction_embeds_graph_once_per_epoch",
    "log_grad_cam",
    "lru_cache_holds_learned_filter",
    "manual_gd_autograd_grad_forward_once",
    "mask_cached_expand",
    "mixup_detach",
    "nograd_clamp_metric",
    "nograd_helper_target",
    "pgd_clean_logits",
    "pgd_forward_outside_loop",
    "plot_denorm",
    "pose_quaternion_slice_normalised",
    "positional_table_plus_input_in_encode",
    "ppo_advantage_attached_over_epochs",
    "preact_three_ops",
    "projectile_drag_leaf",
    "reinforce_agent_keeps_old_log_probs",
    "reinforce_finish_episode_fn",
    "reinforce_step_per_timestep",
    "rmse_sum_not_reset",
    "rotary_angles_cached_from_learned_frequencies",
    "scale_cached_with_accumulation",
    "snn_membrane_and_counts",
    "tbptt_state_list_window",
    "total_loss_backward_each_microbatch",
    "two_batches_forward_then_loop",
    "two_branches",
    "variable_called_target_must_learn",
}
# No rule has the right rewrite, so none may be recommended.
BEYOND_THE_RULES = {
    "ckpt_global_and_residual",
    "ckpt_mask_reused",
    "dist_loc",
    "gan_reentrant_checkpoint",
    "leaf_canvas_outside_loop",
    "leaf_prompt_slot",
    "lora_merge_in_loop",
    "new_forward_loader_next",
    "new_forward_next_batch",
    "out_attr_view_kept",
    "out_empty_passed_to_helper",
    "outputs_listed_before_loop",
    "preds_cat_grows",
    "saliency_normalise_leaf",
    "soft_token_into_embedding",
    "split_mask_scores",
    "state_learned_h0_reset_before_backward",
    "state_transition_after_loss",
    "sum_grad_hook",
}
# Part of these runs is out of sight, and the report says so.
PARTLY_OBSERVED = {
    "compiled_model_output_scaled_outside",
    "targets_made_from_tensors_that_require_grad",
}
# Compiled code may have written unseen.
NO_TRIAL = {"compiled_model_output_scaled_outside"}
# The right fix changes the computation.
NO_REFERENCE = {
    "clipping_between_backward_and_step",
    "foreach_step_between_two_task_losses",
    "gru_hidden_carried_with_retain_graph",
    "layer_states_in_dict_retained",
    "manual_update_first_zero_last",
    "new_forward_loss_augmented",
    "new_forward_target_masked",
    "option_critic_features_computed_before_step",
    "rnn_second_loss_state",
    "step_before_backward_zero_after",
    "step_before_backward_zero_grad_between",
    "step_first_adam_zero_keep",
    "two_losses_inner_loop_sum",
}


@dataclass
class Case:
    kind: str
    compared: list[str]
    cells: list[str]
    marked: dict[str, set[tuple[int, str]]]


def read(path):
    head, *bodies = re.split(r"(?m)^# %% .*\n", path.read_text())
    fields = dict(re.findall(r"(?m)^# (\w+): (.*)$", head))
    marked, cells = {"saves": set(), "writes": set()}, []
    for body in bodies:
        parts = [line.partition("# <-") for line in body.strip("\n").splitlines()]
        for number, (code, _, roles) in enumerate(parts, 2 if body is bodies[-1] else 1):
            for role in marked.keys() & set(re.findall(r"\w+", roles)):
                marked[role].add((number, code.strip()))
        cells.append("".join(f"{code.rstrip()}\n" for code, _, _ in parts))
    return Case(fields["kind"].strip(), fields["compare"].split(";"), cells, marked)


def outcome(cells, compared, extension=False):
    """The first error, or else the compared values."""
    with Notebook(extension) as notebook:
        for cell in cells:
            notebook.run(cell, may_fail=True)
            if notebook.error:
                return f"{type(notebook.error).__name__}: {notebook.error}"
        return [torch.as_tensor(notebook[each.strip()]).detach().clone() for each in compared]


@functools.cache
def plain_outcome(path):
    return outcome(read(path).cells, read(Path(re.sub(r"\.fixed\d*", "", str(path)))).compared)


def is_close(values, expected):
    pairs = zip(values, expected, strict=True)
    return all(a.shape == b.shape and torch.allclose(a, b, 1e-4, 1e-6, True) for a, b in pairs)


@pytest.mark.usefixtures("small_heap")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("flags", ["", " --verify"], ids=["once", "verify"])
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = read(path)
    cells = [*case.cells[:-1], f"%%autograd_check{flags}\n{case.cells[-1]}"]
    checked, plain = outcome(cells, case.compared, extension=True), plain_outcome(path)
    report = json.loads(json.dumps(last_report().to_dict()))

    assert bool(report["blind_spots"]) == (path.stem in PARTLY_OBSERVED)
    if isinstance(plain, str):
        assert checked == plain
    else:
        torch.testing.assert_close(checked, plain, rtol=0, atol=0, equal_nan=True)
    if case.kind == "safe":
        assert report["findings"] == []
        return

    assert {(f["kind"], f["severity"]) for f in report["findings"]} == {(case.kind, "error")}
    for role, marked in case.marked.items():
        named = {(at["line"], at["code"]) for finding in report["findings"] for at in finding[role]}
        assert not marked or (named and named <= marked)

    def is_right(rewrite):
        after = {source["before"].strip(): source["after"] for source in rewrite["sources"]}
        fixed = outcome([without_magic(after.get(c.strip(), c)) for c in cells], case.compared)
        twins = path.parent.glob(f"{path.stem}.fixed*.py")
        return not isinstance(fixed, str) and any(is_close(fixed, plain_outcome(t)) for t in twins)

    fix, choices = report["fix"], report["alternatives"]
    assert len(choices) + bool(fix) <= 3
    assert all(choice["when"] and not choice["verified"] for choice in choices if not fix)
    if path.stem in BEYOND_THE_RULES:
        assert fix is None
        return
    if path.stem in CHOICES:
        assert fix is None and any(map(is_right, choices))
        return
    assert is_right(fix) and fix["stops_gradients"] == []
    has_reference = (
        case.kind in ("saved-modified", "silent-write") and path.stem not in NO_REFERENCE
    )
    is_tried = flags and path.stem not in NO_TRIAL
    assert fix["verified"] is (True if is_tried and has_reference else None)
    assert not flags or is_tried or "could not be undone" in fix["verification"]
