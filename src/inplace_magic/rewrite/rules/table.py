"""This table lists the rules to ask in each situation, best first."""

from __future__ import annotations

from inplace_magic.rewrite.rule import Rule
from inplace_magic.rewrite.rules.backward_args.detach_input import detach_input
from inplace_magic.rewrite.rules.backward_args.drop_backward import drop_backward
from inplace_magic.rewrite.rules.backward_args.restrict_backward import restrict_backward
from inplace_magic.rewrite.rules.backward_args.restrict_first_backward import (
    restrict_first_backward,
)
from inplace_magic.rewrite.rules.backward_args.retain_graph import retain_graph
from inplace_magic.rewrite.rules.carried_graph.clear_store import clear_store
from inplace_magic.rewrite.rules.carried_graph.compute_at_use import compute_at_use
from inplace_magic.rewrite.rules.carried_graph.compute_in_loop import compute_in_loop
from inplace_magic.rewrite.rules.carried_graph.detach_once import detach_computed, detach_constant
from inplace_magic.rewrite.rules.carried_graph.detach_state import detach_state
from inplace_magic.rewrite.rules.carried_graph.detach_store import detach_store
from inplace_magic.rewrite.rules.carried_graph.drop_cache import drop_cache
from inplace_magic.rewrite.rules.carried_graph.make_parameter import make_parameter
from inplace_magic.rewrite.rules.carried_graph.restart_state import restart_state
from inplace_magic.rewrite.rules.carried_graph.update_in_place import update_in_place
from inplace_magic.rewrite.rules.copy.copy_all_saved import copy_all_saved
from inplace_magic.rewrite.rules.copy.copy_expansion import copy_expansion
from inplace_magic.rewrite.rules.copy.copy_once import copy_once
from inplace_magic.rewrite.rules.copy.copy_saved import copy_saved
from inplace_magic.rewrite.rules.copy.copy_source import copy_source
from inplace_magic.rewrite.rules.copy.run_on_copy import run_on_copy
from inplace_magic.rewrite.rules.leaves.drop_requires_grad import drop_requires_grad
from inplace_magic.rewrite.rules.leaves.leave_leaf import leave_leaf
from inplace_magic.rewrite.rules.leaves.no_grad import no_grad
from inplace_magic.rewrite.rules.out_of_place.assign_result import assign_result
from inplace_magic.rewrite.rules.out_of_place.copy_alias import copy_alias
from inplace_magic.rewrite.rules.out_of_place.copy_argument import copy_argument
from inplace_magic.rewrite.rules.out_of_place.copy_before_writing import copy_before_writing
from inplace_magic.rewrite.rules.out_of_place.out_of_place import out_of_place
from inplace_magic.rewrite.rules.out_of_place.record_write import record_write
from inplace_magic.rewrite.rules.out_of_place.spare_saved_in_backward import spare_saved_in_backward
from inplace_magic.rewrite.rules.out_of_place.switch_off_inplace import switch_off_inplace
from inplace_magic.rewrite.rules.out_of_place.write_to_copy import write_to_copy
from inplace_magic.rewrite.rules.reorder.gradients_before_step import gradients_before_step
from inplace_magic.rewrite.rules.reorder.new_forward import new_forward
from inplace_magic.rewrite.rules.reorder.one_backward import one_backward
from inplace_magic.rewrite.rules.reorder.one_step import one_step
from inplace_magic.rewrite.rules.reorder.split_backward import split_backward
from inplace_magic.rewrite.rules.reorder.step_after_backward import step_after_backward
from inplace_magic.rewrite.rules.reorder.steps_after_loop import steps_after_loop
from inplace_magic.rewrite.rules.reorder.steps_last import steps_last
from inplace_magic.rewrite.rules.reorder.swap_updates import swap_updates
from inplace_magic.rewrite.rules.reorder.write_after_backward import write_after_backward
from inplace_magic.rewrite.rules.views.copy_parts import copy_parts
from inplace_magic.rewrite.rules.views.index_parts import index_parts
from inplace_magic.rewrite.rules.views.leave_inference_mode import leave_inference_mode
from inplace_magic.rewrite.rules.views.view_with_grad import view_with_grad
from inplace_magic.rewrite.situations import Situation

RULES_BY_SITUATION: dict[Situation, tuple[Rule, ...]] = {
    Situation.OVERWRITTEN: (
        out_of_place,
        spare_saved_in_backward,
        switch_off_inplace,
        copy_saved,
        copy_before_writing,
        copy_once,
        run_on_copy,
        write_after_backward,
        split_backward,
        record_write,
        copy_alias,
        copy_argument,
        write_to_copy,
        copy_all_saved,
        new_forward,
    ),
    Situation.STEP_BEFORE_BACKWARD: (
        detach_input,
        restrict_backward,
        steps_last,
        steps_after_loop,
        swap_updates,
        step_after_backward,
        copy_saved,
        gradients_before_step,
        new_forward,
        one_step,
        copy_all_saved,
    ),
    Situation.FORWARD_BEFORE_LAST_STEP: (
        steps_after_loop,
        restrict_backward,
        new_forward,
        one_backward,
    ),
    Situation.SECOND_BACKWARD: (
        drop_backward,
        detach_input,
        restrict_first_backward,
        retain_graph,
        restrict_backward,
        steps_last,
        steps_after_loop,
        gradients_before_step,
        new_forward,
        one_step,
    ),
    Situation.CARRIED_GRAPH: (
        retain_graph,
        update_in_place,
        clear_store,
        detach_store,
        detach_state,
        restart_state,
        one_backward,
        restrict_backward,
    ),
    Situation.COMPUTED_ONCE: (
        steps_after_loop,
        detach_constant,
        restrict_backward,
        retain_graph,
        detach_computed,
        compute_in_loop,
        drop_cache,
        compute_at_use,
        one_backward,
    ),
    Situation.FORGOTTEN_PARAMETER: (make_parameter, detach_computed),
    Situation.LEAF: (switch_off_inplace, drop_requires_grad, leave_leaf, no_grad),
    Situation.PART_OF_SPLIT: (
        out_of_place,
        switch_off_inplace,
        copy_parts,
        index_parts,
        write_to_copy,
    ),
    Situation.VIEW_WITHOUT_GRAD: (out_of_place, copy_before_writing, view_with_grad, write_to_copy),
    Situation.VIEW_FROM_FUNCTION: (
        out_of_place,
        switch_off_inplace,
        copy_before_writing,
        write_to_copy,
    ),
    Situation.REPEATED_ELEMENTS: (copy_expansion, out_of_place, write_to_copy),
    Situation.OVERLAPPING_SOURCE: (copy_source,),
    Situation.OUT_ARGUMENT: (no_grad, assign_result),
    Situation.INFERENCE_TENSOR: (
        leave_inference_mode,
        out_of_place,
        copy_before_writing,
        write_to_copy,
    ),
    Situation.INFERENCE_TENSOR_SAVED: (leave_inference_mode,),
}
