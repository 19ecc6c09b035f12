<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="attnfuzz" tests="53" skipped="35" failures="2" errors="0">
    <testsuite name="unfused" tests="1" skipped="0" errors="0" failures="0" time="223.110">
        <testcase name="search"/>
    </testsuite>
    <testsuite name="flash" tests="1" skipped="0" errors="0" failures="0" time="222.720">
        <testcase name="search"/>
    </testsuite>
    <testsuite name="decode" tests="1" skipped="0" errors="0" failures="0" time="222.745">
        <testcase name="search"/>
    </testsuite>
    <testsuite name="cudnn-frontend" tests="1" skipped="1" errors="0" failures="0" time="0.000">
        <testcase name="search">
            <skipped message="`cudnn` is not installed: pip install torch nvidia-cudnn-frontend"/>
        </testcase>
    </testsuite>
    <testsuite name="flash-attn-2" tests="1" skipped="1" errors="0" failures="0" time="0.000">
        <testcase name="search">
            <skipped message="`flash_attn` is not installed: pip install --no-build-isolation flash-attn"/>
        </testcase>
    </testsuite>
    <testsuite name="flash-attn-3" tests="1" skipped="1" errors="0" failures="0" time="0.000">
        <testcase name="search">
            <skipped message="`flash_attn_interface` is not installed: pip install --no-build-isolation &apos;git+https://github.com/Dao-AILab/flash-attention#subdirectory=hopper&apos;"/>
        </testcase>
    </testsuite>
    <testsuite name="flashinfer" tests="1" skipped="1" errors="0" failures="0" time="0.000">
        <testcase name="search">
            <skipped message="`flashinfer` is not installed: pip install flashinfer-python"/>
        </testcase>
    </testsuite>
    <testsuite name="flashinfer-fa3" tests="1" skipped="1" errors="0" failures="0" time="0.000">
        <testcase name="search">
            <skipped message="`flashinfer` is not installed: pip install flashinfer-python"/>
        </testcase>
    </testsuite>
    <testsuite name="flex-compiled" tests="1" skipped="0" errors="0" failures="0" time="222.730">
        <testcase name="search"/>
    </testsuite>
    <testsuite name="flex-cuda" tests="1" skipped="1" errors="0" failures="0" time="0.000">
        <testcase name="search">
            <skipped message="PyTorch sees no NVIDIA GPU"/>
        </testcase>
    </testsuite>
    <testsuite name="flex-eager" tests="1" skipped="0" errors="0" failures="0" time="222.656">
        <testcase name="search"/>
    </testsuite>
    <testsuite name="jax" tests="3" skipped="2" errors="0" failures="0" time="223.648">
        <testcase name="search"/>
        <testcase name="jax-jit-bf16-one-key" classname="jax">
            <skipped message="A fault of the library: see reports/findings.md."/>
            <system-out>FINDING jax: error
  It fails with JaxRuntimeError: INVALID_ARGUMENT: Algorithm not supported by the
  ElementalIrEmitter: ALG_DOT_BF16_BF16_F32. It shows in bf16, with or without causal masking, a
  left window, a scale other than 1/sqrt(D), grouped heads. Ordinary inputs show it. If that is
  intended, declare dtypes=[&quot;f32&quot;, &quot;f16&quot;] or length_multiple=16.

  case        bf16, q [1, 1, 1, 1], k [1, 1, 1, 1]
  result      JaxRuntimeError: INVALID_ARGUMENT: Algorithm not supported by the ElementalIrEmitter: ALG_DOT_BF16_BF16_F32
              at jax_nn.py:28
  passes on   unfused, flash, decode, flex-compiled, flex-eager, mlx, pallas-gpu, torch-cpu-flash, torch-math, transformers-eager and transformers-sdpa
  replay      attnfuzz replay corpus/libraries/jax-jit-bf16-one-key.json --python .venv/bin/python</system-out>
        </testcase>
        <testcase name="jax-jit-f16" classname="jax">
            <skipped message="A fault of the library: see reports/findings.md."/>
            <system-out>FINDING jax: error
  It fails with ValueError: The precision &apos;F16_F16_F32&apos; is not supported by dot_general on CPU. It
  shows in f16, with or without causal masking, a left window, right padding, a scale other than
  1/sqrt(D), grouped heads. Ordinary inputs show it. If that is intended, declare dtypes=[&quot;f32&quot;,
  &quot;bf16&quot;].

  case        f16, q [1, 1, 1, 1], k [1, 1, 1, 1]
  result      ValueError: The precision &apos;F16_F16_F32&apos; is not supported by dot_general on CPU
              at jax_nn.py:28
  seen in     128 cases
  passes on   unfused, flash, decode, flex-compiled, flex-eager, mlx, onnxruntime-attention, onnxruntime-mha, pallas-gpu, torch-cpu-flash, torch-math, transformers-eager and transformers-sdpa
  replay      attnfuzz replay corpus/libraries/jax-jit-f16.json --python .venv/bin/python</system-out>
        </testcase>
    </testsuite>
    <testsuite name="jax-cudnn" tests="1" skipped="1" errors="0" failures="0" time="0.000">
        <testcase name="search">
            <skipped message="JAX sees no cuda device"/>
        </testcase>
    </testsuite>
    <testsuite name="mlx" tests="1" skipped="0" errors="0" failures="0" time="223.055">
        <testcase name="search"/>
    </testsuite>
    <testsuite name="onnxruntime-attention" tests="3" skipped="2" errors="0" failures="0" time="222.799">
        <testcase name="search"/>
        <testcase name="onnxruntime-attention-broadcast-mask" classname="onnxruntime-attention">
            <skipped message="A fault of the library: see reports/findings.md."/>
            <system-out>FINDING onnxruntime-attention: error
  It fails with Fail: [ONNXRuntimeError] : 1 : FAIL : Non-zero status code returned while running
  Attention node. Name:&apos;&apos; Status Message:
  /onnxruntime_src/onnxruntime/core/providers/cpu/llm/attention_helper.h:70
  onnxruntime::common::Status onnxruntime::attention_helper::ComputeOutputShapeForAttention(const
  onnxruntime::Tensor*, const onnxruntime::Tensor*, const onnxruntime::Tensor*, const
  onnxruntime::Tensor*, const onnxruntime::Tensor*, const onnxruntime::Tensor*, const
  onnxruntime::Tensor*, bool, float, int, QKMatMulOutputMode, int, int, float, AttentionParameters&amp;,
  onnxruntime::TensorShape&amp;, onnxruntime::TensorShape&amp;, onnxruntime::TensorShape&amp;,
  onnxruntime::TensorShape&amp;, bool) attn_mask == nullptr ||
  attn_mask-&gt;Shape()[attn_mask-&gt;Shape().NumDimensions() - 2] == Q-&gt;Shape()[2] was false.
  inconsistent q_sequence_length (between attn_mask and Q). It shows in any dtype, with or without
  causal masking, a left window, a softcap, a scale other than 1/sqrt(D), grouped heads. Ordinary
  inputs show it.

  case        f32, q [1, 1, 2, 1], k [1, 1, 1, 1]
  result      Fail: [ONNXRuntimeError] : 1 : FAIL : Non-zero status code returned while running Attention node. Name:&apos;&apos; Status Message: /onnxruntime_src/onnxruntime/core/providers/cpu/llm/attention_helper.h:70 onnxruntime::common::Status onnxruntime::attention_helper::ComputeOutputShapeForAttention(const onnxruntime::Tensor*, const onnxruntime::Tensor*, const onnxruntime::Tensor*, const onnxruntime::Tensor*, const onnxruntime::Tensor*, const onnxruntime::Tensor*, const onnxruntime::Tensor*, bool, float, int, QKMatMulOutputMode, int, int, float, AttentionParameters&amp;, onnxruntime::TensorShape&amp;, onnxruntime::TensorShape&amp;, onnxruntime::TensorShape&amp;, onnxruntime::TensorShape&amp;, bool) attn_mask == nullptr || attn_mask-&gt;Shape()[attn_mask-&gt;Shape().NumDimensions() - 2] == Q-&gt;Shape()[2] was false. inconsistent q_sequence_length (between attn_mask and Q)
              at onnxruntime_inference_collection.py:406
  seen in     394 cases
  passes on   unfused, flash, decode, flex-compiled, flex-eager, jax, mlx, onnxruntime-mha, pallas-gpu, torch-cpu-flash, torch-math, transformers-eager and transformers-sdpa
  replay      attnfuzz replay corpus/libraries/onnxruntime-attention-broadcast-mask.json --python .venv/bin/python</system-out>
        </testcase>
        <testcase name="onnxruntime-attention-causal-one-query" classname="onnxruntime-attention">
            <skipped message="A fault of the library: see reports/findings.md."/>
            <system-out>FINDING onnxruntime-attention: mismatch (causal)
  Causality is ignored: rows see later keys. It needs one query, causal masking and a query offset.
  It shows in any dtype, with or without a softcap, a scale other than 1/sqrt(D), grouped heads.
  Ordinary inputs show it.

  case        f32, q [1, 1, 1, 1], k [1, 1, 3, 1], causal, q_offset [1]
  result      out[0, 0, 0, 0] is 0.33333334, expected 0
  seen in     10 cases
  passes on   unfused, flash, decode, flex-compiled, flex-eager, jax, mlx, onnxruntime-mha, torch-cpu-flash, torch-math, transformers-eager and transformers-sdpa
  replay      attnfuzz replay corpus/libraries/onnxruntime-attention-causal-one-query.json --python .venv/bin/python</system-out>
        </testcase>
    </testsuite>
    <testsuite name="onnxruntime-gqa" tests="2" skipped="1" errors="0" failures="0" time="222.651">
        <testcase name="search"/>
        <testcase name="onnxruntime-gqa-zero-scale" classname="onnxruntime-gqa">
            <skipped message="A fault of the library: see reports/findings.md."/>
            <system-out>FINDING onnxruntime-gqa: mismatch (scale)
  The scale is replaced by the default: 0 behaves as 1/sqrt(64) = 0.125. It needs a scale of 0 or
  below. It shows in any dtype, with or without a left window, a softcap, grouped heads. Ordinary
  inputs show it. If that is intended, declare scales=&quot;nonzero&quot;.

  case        f32, q [1, 1, 2, 8], k [1, 1, 2, 8], scale 0, causal
  result      out[0, 0, 1, 0] is 0.587479, expected 0.5: 81540 times the rounding bound of 1.073e-6
  seen in     284 cases
  passes on   unfused, flash, decode, flex-eager, jax, mlx, pallas-gpu, torch-math and transformers-eager
  also fails  onnxruntime-mha, torch-cpu-flash and transformers-sdpa
  replay      attnfuzz replay corpus/libraries/onnxruntime-gqa-zero-scale.json --python .venv/bin/python</system-out>
        </testcase>
    </testsuite>
    <testsuite name="onnxruntime-mha" tests="3" skipped="2" errors="0" failures="0" time="222.693">
        <testcase name="search"/>
        <testcase name="onnxruntime-mha-causal-last-row" classname="onnxruntime-mha">
            <skipped message="A fault of the library: see reports/findings.md."/>
            <system-out>FINDING onnxruntime-mha: mismatch
  Cause unknown: with 2 keys, row 0 gives weight to hidden key 1. It needs causal masking. It shows
  in any dtype, with or without a scale other than 1/sqrt(D). Ordinary inputs show it.

     row  expected  observed
       0  #.        #+
  from key 0 on (# seen, - lost, + gained) in f32, q [1, 1, 1, 1], k [1, 1, 2, 1], causal

  case        f32, q [1, 1, 1, 1], k [1, 1, 2, 1], causal
  result      out[0, 0, 0, 0] is -0.5, expected 0
  seen in     1363 cases
  replay      attnfuzz replay corpus/libraries/onnxruntime-mha-causal-last-row.json --python .venv/bin/python</system-out>
        </testcase>
        <testcase name="onnxruntime-mha-zero-scale" classname="onnxruntime-mha">
            <skipped message="A fault of the library: see reports/findings.md."/>
            <system-out>FINDING onnxruntime-mha: mismatch (scale)
  The scale is replaced by the default: 0 behaves as 1/sqrt(64) = 0.125. It needs a scale of 0 or
  below. It shows in any dtype, with or without causal masking. Ordinary inputs show it. If that is
  intended, declare scales=&quot;nonzero&quot;.

  case        f32, q [1, 1, 1, 1], k [1, 1, 2, 1], scale 0
  result      out[0, 0, 0, 0] is 0.7310586, expected 0.5: 215400 times the rounding bound of 1.073e-6
  seen in     188 cases
  replay      attnfuzz replay corpus/libraries/onnxruntime-mha-zero-scale.json --python .venv/bin/python</system-out>
        </testcase>
    </testsuite>
    <testsuite name="pallas-gpu" tests="4" skipped="3" errors="0" failures="0" time="224.469">
        <testcase name="search"/>
        <testcase name="pallas-gpu-backward-ragged-block" classname="pallas-gpu">
            <skipped message="A fault of the library: see reports/findings.md."/>
            <system-out>FINDING pallas-gpu: non-finite in dV
  Cause unknown: the output is right, but dV is not finite. It needs 33 queries or more and 33 keys
  or more. It shows in any dtype, with or without causal masking, a scale other than 1/sqrt(D).
  Ordinary inputs show it.

  case        f32, q [1, 1, 33, 1], k [1, 1, 33, 1], gradients
  result      dv[0, 0, 0, 0] is NaN, expected 0
  replay      attnfuzz replay corpus/libraries/pallas-gpu-backward-ragged-block.json --python .venv/bin/python</system-out>
        </testcase>
        <testcase name="pallas-gpu-causal-past-the-keys" classname="pallas-gpu">
            <skipped message="A fault of the library: see reports/findings.md."/>
            <system-out>FINDING pallas-gpu: non-finite
  Cause unknown: the output holds NaN. It needs more queries than keys. It shows in any dtype, with
  or without a scale other than 1/sqrt(D). Ordinary inputs show it.

  case        f32, q [1, 1, 2, 1], k [1, 1, 1, 1], causal
  result      out[0, 0, 1, 0] is NaN, expected 0
  replay      attnfuzz replay corpus/libraries/pallas-gpu-causal-past-the-keys.json --python .venv/bin/python</system-out>
        </testcase>
        <testcase name="pallas-gpu-decode-dtype" classname="pallas-gpu">
            <skipped message="A fault of the library: see reports/findings.md."/>
            <system-out>FINDING pallas-gpu: bad-output
  The output has the wrong dtype: f32, where f16 was expected. It shows in f16 and bf16, with or
  without right padding, a scale other than 1/sqrt(D), grouped heads. Ordinary inputs show it. If
  that is intended, declare dtypes=[&quot;f32&quot;].

  case        f16, q [1, 1, 1, 1], k [1, 1, 256, 1]
  result      the output has the wrong dtype: f32, where f16 was expected
  seen in     64 cases
  replay      attnfuzz replay corpus/libraries/pallas-gpu-decode-dtype.json --python .venv/bin/python</system-out>
        </testcase>
    </testsuite>
    <testsuite name="pallas-tpu" tests="1" skipped="0" errors="0" failures="0" time="230.479">
        <testcase name="search"/>
    </testsuite>
    <testsuite name="te-flash" tests="1" skipped="1" errors="0" failures="0" time="0.000">
        <testcase name="search">
            <skipped message="`transformer_engine` is not installed: pip install --no-build-isolation &apos;transformer-engine[pytorch]&apos; flash-attn"/>
        </testcase>
    </testsuite>
    <testsuite name="te-fused" tests="1" skipped="1" errors="0" failures="0" time="0.000">
        <testcase name="search">
            <skipped message="`transformer_engine` is not installed: pip install --no-build-isolation &apos;transformer-engine[pytorch]&apos;"/>
        </testcase>
    </testsuite>
    <testsuite name="te-unfused" tests="1" skipped="1" errors="0" failures="0" time="0.000">
        <testcase name="search">
            <skipped message="`transformer_engine` is not installed: pip install --no-build-isolation &apos;transformer-engine[pytorch]&apos;"/>
        </testcase>
    </testsuite>
    <testsuite name="torch-cpu-flash" tests="2" skipped="1" errors="0" failures="0" time="222.723">
        <testcase name="search"/>
        <testcase name="torch-cpu-flash-causal-scale" classname="torch-cpu-flash">
            <skipped message="A fault of the library: see reports/findings.md."/>
            <system-out>FINDING torch-cpu-flash: non-finite
  Cause unknown: the output holds NaN. It needs a scale of 0 or below. It shows in any dtype, with
  or without grouped heads. Ordinary inputs show it. If that is intended, declare scales=&quot;positive&quot;.

  case        f32, q [1, 1, 2, 1], k [1, 1, 2, 1], scale -1, causal
  result      out[0, 0, 0, 0] is NaN, expected 0
  seen in     164 cases
  replay      attnfuzz replay corpus/libraries/torch-cpu-flash-causal-scale.json --python .venv/bin/python</system-out>
        </testcase>
    </testsuite>
    <testsuite name="torch-cudnn" tests="1" skipped="1" errors="0" failures="0" time="0.000">
        <testcase name="search">
            <skipped message="PyTorch sees no NVIDIA GPU"/>
        </testcase>
    </testsuite>
    <testsuite name="torch-efficient" tests="1" skipped="1" errors="0" failures="0" time="0.000">
        <testcase name="search">
            <skipped message="PyTorch sees no NVIDIA GPU"/>
        </testcase>
    </testsuite>
    <testsuite name="torch-flash" tests="1" skipped="1" errors="0" failures="0" time="0.000">
        <testcase name="search">
            <skipped message="PyTorch sees no NVIDIA GPU"/>
        </testcase>
    </testsuite>
    <testsuite name="torch-flash-varlen" tests="1" skipped="1" errors="0" failures="0" time="0.000">
        <testcase name="search">
            <skipped message="PyTorch sees no NVIDIA GPU"/>
        </testcase>
    </testsuite>
    <testsuite name="torch-math" tests="1" skipped="0" errors="0" failures="0" time="235.023">
        <testcase name="search"/>
    </testsuite>
    <testsuite name="torch-xla-flash" tests="1" skipped="1" errors="0" failures="0" time="0.000">
        <testcase name="search">
            <skipped message="`torch_xla` is not installed: pip install &apos;torch==2.9.*&apos; &apos;torch_xla[tpu,pallas]==2.9.*&apos;"/>
        </testcase>
    </testsuite>
    <testsuite name="transformers-eager" tests="5" skipped="3" errors="0" failures="1" time="222.678">
        <testcase name="search"/>
        <testcase name="transformers-eager-window-of-one" classname="transformers-eager">
            <skipped message="A fault of the library: see reports/findings.md."/>
            <system-out>FINDING transformers-eager: mismatch (window)
  The window is ignored: (0, none) behaves as (none, none). It needs one query and a left window. It
  shows in any dtype, with or without a softcap, a scale other than 1/sqrt(D), grouped heads.
  Ordinary inputs show it.

  case        f32, q [1, 1, 1, 1], k [1, 1, 2, 1], causal, window (0, none), q_offset [1]
  result      out[0, 0, 0, 0] is 0.5, expected 0
  seen in     4 cases
  replay      attnfuzz replay corpus/libraries/transformers-eager-window-of-one.json --python .venv/bin/python</system-out>
        </testcase>
        <testcase name="transformers-eager-window-of-one-error" classname="transformers-eager">
            <skipped message="A fault of the library: see reports/findings.md."/>
            <system-out>FINDING transformers-eager: error
  It fails with RuntimeError: The size of tensor a (3) must match the size of tensor b (2) at non-
  singleton dimension 3. It needs a left window and a window side of 0. It shows in any dtype, with
  or without a softcap, a scale other than 1/sqrt(D), grouped heads. Ordinary inputs show it.

  case        f32, q [1, 1, 2, 1], k [1, 1, 3, 1], causal, window (0, none), q_offset [1]
  result      RuntimeError: The size of tensor a (3) must match the size of tensor b (2) at non-singleton dimension 3
              at modeling_gemma2.py:200
  seen in     9 cases
  replay      attnfuzz replay corpus/libraries/transformers-eager-window-of-one-error.json --python .venv/bin/python</system-out>
        </testcase>
        <testcase name="transformers-eager-padding-4bd21d1c" classname="transformers-eager">
            <failure message="Padding gets weight: the key range 63..64 behaves as 0..64. It needs one query, a left window, a window side of 0 and left padding. It shows in any dtype, with or without a softcap, a scale other than 1/sqrt(D), grouped heads. Ordinary inputs show it."/>
            <system-out>FINDING transformers-eager: mismatch (padding)
  Padding gets weight: the key range 63..64 behaves as 0..64. It needs one query, a left window, a
  window side of 0 and left padding. It shows in any dtype, with or without a softcap, a scale other
  than 1/sqrt(D), grouped heads. Ordinary inputs show it.

     row  expected                          observed
       0  ................................  ++++++++++++++++++++++++++++++++
  from key 0 on (# seen, - lost, + gained) in f32, q [2, 2, 1, 4], k [2, 1, 66, 4], softcap 2,
  causal, window (0, none), q_offset [65, 65], kv_start [29, 9]

  case        f32, q [1, 1, 1, 1], k [1, 1, 2, 1], causal, window (0, none), q_offset [1], kv_start [1]
  result      out[0, 0, 0, 0] is -0.5, expected -1: 524300 times the rounding bound of 9.537e-7
  replay      attnfuzz replay corpus/found/transformers-eager-padding-4bd21d1c.json --python .venv/bin/python</system-out>
        </testcase>
        <testcase name="transformers-eager-window-of-one-padding" classname="transformers-eager">
            <skipped message="A fault of the library: see reports/findings.md."/>
            <system-out>FINDING transformers-eager: mismatch (padding)
  Padding gets weight: the key range 28..29 behaves as 0..29. It needs one query, a left window, a
  window side of 0 and left padding. It shows in any dtype, with or without a softcap, a scale other
  than 1/sqrt(D), grouped heads. Ordinary inputs show it.

  case        f32, q [1, 1, 1, 1], k [1, 1, 2, 1], causal, window (0, none), q_offset [1], kv_start [1]
  result      out[0, 0, 0, 0] is -0.5, expected -1: 524300 times the rounding bound of 9.537e-7
  replay      attnfuzz replay corpus/libraries/transformers-eager-window-of-one-padding.json --python .venv/bin/python</system-out>
        </testcase>
    </testsuite>
    <testsuite name="transformers-sdpa" tests="5" skipped="3" errors="0" failures="1" time="222.805">
        <testcase name="search"/>
        <testcase name="transformers-sdpa-causal-scale" classname="transformers-sdpa">
            <skipped message="A fault of the library: see reports/findings.md."/>
            <system-out>FINDING transformers-sdpa: non-finite
  Cause unknown: the output holds NaN. It needs a scale of 0 or below. It shows in any dtype, with
  or without grouped heads. Ordinary inputs show it. If that is intended, declare scales=&quot;positive&quot;.

  case        f32, q [1, 1, 2, 1], k [1, 1, 2, 1], scale 0, causal
  result      out[0, 0, 0, 0] is NaN, expected 0
  seen in     88 cases
  replay      attnfuzz replay corpus/libraries/transformers-sdpa-causal-scale.json --python .venv/bin/python</system-out>
        </testcase>
        <testcase name="transformers-sdpa-window-of-one-error" classname="transformers-sdpa">
            <skipped message="A fault of the library: see reports/findings.md."/>
            <system-out>FINDING transformers-sdpa: error
  It fails with RuntimeError: The size of tensor a (3) must match the size of tensor b (2) at non-
  singleton dimension 3. It needs a left window and a window side of 0. It shows in any dtype, with
  or without a scale other than 1/sqrt(D), grouped heads. Ordinary inputs show it.

  case        f32, q [1, 1, 2, 1], k [1, 1, 3, 1], causal, window (0, none), q_offset [1]
  result      RuntimeError: The size of tensor a (3) must match the size of tensor b (2) at non-singleton dimension 3
              at sdpa_attention.py:183
  seen in     11 cases
  replay      attnfuzz replay corpus/libraries/transformers-sdpa-window-of-one-error.json --python .venv/bin/python</system-out>
        </testcase>
        <testcase name="transformers-sdpa-window-3bd7df58" classname="transformers-sdpa">
            <failure message="The window is ignored: (0, none) behaves as (none, none). It needs one query, a left window and a window side of 0. It shows in any dtype, with or without a scale other than 1/sqrt(D), grouped heads. Ordinary inputs show it."/>
            <system-out>FINDING transformers-sdpa: mismatch (window)
  The window is ignored: (0, none) behaves as (none, none). It needs one query, a left window and a
  window side of 0. It shows in any dtype, with or without a scale other than 1/sqrt(D), grouped
  heads. Ordinary inputs show it.

     row  expected                   observed
       0  ........................#  ++++++++++++++++++++++++#
  from key 0 on (# seen, - lost, + gained) in f32, q [2, 2, 1, 8], k [2, 2, 25, 8], causal, window
  (0, none), q_offset [24, 24]

  case        f32, q [1, 1, 1, 1], k [1, 1, 2, 1], causal, window (0, none), q_offset [1]
  result      out[0, 0, 0, 0] is 0.5, expected 0
  seen in     9 cases
  replay      attnfuzz replay corpus/found/transformers-sdpa-window-3bd7df58.json --python .venv/bin/python</system-out>
        </testcase>
        <testcase name="transformers-sdpa-window-of-one" classname="transformers-sdpa">
            <skipped message="A fault of the library: see reports/findings.md."/>
            <system-out>FINDING transformers-sdpa: mismatch (window)
  The window is ignored: (0, none) behaves as (none, none). It needs one query, a left window and a
  window side of 0. It shows in any dtype, with or without a scale other than 1/sqrt(D), grouped
  heads. Ordinary inputs show it.

  case        f32, q [1, 1, 1, 1], k [1, 1, 2, 1], causal, window (0, none), q_offset [1]
  result      out[0, 0, 0, 0] is 0.5, expected 0
  replay      attnfuzz replay corpus/libraries/transformers-sdpa-window-of-one.json --python .venv/bin/python</system-out>
        </testcase>
    </testsuite>
    <testsuite name="xformers-cutlass" tests="1" skipped="1" errors="0" failures="0" time="0.000">
        <testcase name="search">
            <skipped message="`xformers` is not installed: pip install xformers mslk  # from PyTorch&apos;s own index, for your CUDA version"/>
        </testcase>
    </testsuite>
    <testsuite name="xformers-flash" tests="1" skipped="1" errors="0" failures="0" time="0.000">
        <testcase name="search">
            <skipped message="`xformers` is not installed: pip install xformers mslk  # from PyTorch&apos;s own index, for your CUDA version"/>
        </testcase>
    </testsuite>
    <testsuite name="xformers-splitk" tests="1" skipped="1" errors="0" failures="0" time="0.000">
        <testcase name="search">
            <skipped message="`xformers` is not installed: pip install xformers mslk  # from PyTorch&apos;s own index, for your CUDA version"/>
        </testcase>
    </testsuite>
</testsuites>
