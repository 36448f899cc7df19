"""A sample of ONNX's own node tests. onnx_node_cases.py runs them all, on any device."""

import numpy as np
import onnx
import pytest
from harness import floats
from onnx_files import proto
from onnx_node_cases import cases, outcome

import kernlet as kl
from kernlet import onnx_backend

PASSING = """
    affine_grid_2d argmax_negative_axis_keepdims_random_select_last_index attention_4d_gqa_causal
    averagepool_2d_ceil_last_window_starts_on_pad bitshift_right_uint16 center_crop_pad_crop_and_pad
    constant_pad_negative_pads convinteger_with_padding convtranspose_output_shape convtranspose_3d
    dequantizelinear_blocked dynamicquantizelinear einsum_batch_diagonal eyelike_populate_off_main_diagonal
    gather_elements_negative_indices gathernd_example_int32_batch_dim1 gemm_all_attributes
    gridsample_bicubic gridsample_reflection_padding gridsample_volumetric_nearest_align_corners_1
    group_normalization_epsilon gru_batchwise hardmax_axis_1 if isinf_negative l1normalization_axis_1
    layer_normalization_3d_axis_negative_2_epsilon logsoftmax_small_log_probability_float32_axis_1
    lppool_2d_same_lower lstm_with_peepholes matmulinteger maxpool_with_argmax_2d_precomputed_strides
    maxunpool_export_without_output_shape mod_mixed_sign_int8 onehot_negative_indices pow_types_float32_int64
    qlinearconv qlinearmatmul_3D_int8_float32 quantizelinear_axis reduce_max_empty_set
    reduce_sum_empty_axes_input_noop reshape_zero_and_negative_dim resize_downsample_sizes_cubic_antialias
    resize_tf_crop_and_resize reversesequence_batch rms_normalization_2d_axis0 rotary_embedding
    scatter_elements_with_reduction_max shape_clip_start slice_neg_steps split_1d_uneven_split_opset18
    top_k_smallest tril_neg upsample_nearest batchnorm_example_training_mode compress_1 loop11 scan9_sum
    col2im_dilations deform_conv_with_mask_bias det_nd dft_irfft melweightmatrix roialign_mode_max stft
    bitcast_float32_to_int32 cumprod_1d_reverse_exclusive
    nonmaxsuppression_two_batches scatternd_mean_integer tensorscatter_circular unique_not_sorted_without_axis
"""
REFUSED = [
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "cast_FLOAT_to_FLOAT8E4M3FN",
    "string_concat",
]


@pytest.mark.parametrize("name", PASSING.split())
def test_a_node_test_passes(name):
    assert outcome(cases()[name], "cpu") == "passed"


@pytest.mark.parametrize("name", REFUSED)
def test_a_node_test_is_refused(name):
    with pytest.raises(kl.UnsupportedError):
        outcome(cases()[name], "cpu")


def test_the_backend_compiles_for_each_value_of_an_axis():
    prepared = onnx_backend.prepare(proto("(float[2, 3] x, int64[1] a) => (y) { y = ReduceMax(x, a) }"))
    x = floats(2, 3)
    for axis in (0, 1, 0):
        np.testing.assert_array_equal(prepared.run([x, np.int64([axis])]).y, x.max(axis, keepdims=True))
    with pytest.raises(kl.ValidationError, match="'x', 'a'"):
        prepared.run([x])


def test_the_backend_runs_a_node():
    (y,) = onnx_backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [np.float32([1, -2])])
    assert y.tolist() == [-1, 2]
    assert not onnx_backend.supports_device("abacus")
