/* Quaver: 8-bit linear layers, fused dense layers and 8-bit optimizers on CPUs and CUDA GPUs.
 *
 * Rules that hold for every op:
 * - Arguments come as context, inputs, options, outputs. The caller makes the outputs. NULL options
 *   mean the defaults; a tensor may be NULL only where its contract says "optional".
 * - "float" is f32, f16 or bf16. [..., K] is any rank from 1 up. Any strides and alignment work.
 * - An output must not overlap itself or another argument, unless its contract allows that.
 * - The op runs where its tensors live. On a GPU it is queued on the context's stream, never waits
 *   for the device and can be captured in a CUDA graph.
 * - A refused call writes nothing, and qv_last_error() names the cause.
 *
 * And for the rest:
 * - A handle that a function makes is the caller's to destroy; on failure none is made.
 * - A struct that starts with `size` may grow in later releases. Start from its qv_*_defaults(), or
 *   where it has none from zeros with `size` set to its sizeof.
 */
#ifndef QUAVER_QUAVER_H
#define QUAVER_QUAVER_H

#include "quaver/activation.h"
#include "quaver/adapter.h"
#include "quaver/block.h"
#include "quaver/blockwise.h"
#include "quaver/context.h"
#include "quaver/dense.h"
#include "quaver/experts.h"
#include "quaver/file.h"
#include "quaver/fourbit.h"
#include "quaver/graph.h"
#include "quaver/int8_linear.h"
#include "quaver/int8_primitives.h"
#include "quaver/lora.h"
#include "quaver/mlp.h"
#include "quaver/model.h"
#include "quaver/moments.h"
#include "quaver/optimizer.h"
#include "quaver/sampling.h"
#include "quaver/status.h"
#include "quaver/tensor.h"
#include "quaver/training.h"
#include "quaver/transformer.h"
#include "quaver/weight.h"
#include "quaver/writer.h"

#endif
