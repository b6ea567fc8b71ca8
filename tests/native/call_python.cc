// An FFI handler that gives its buffers to a function of `emulated_gpu.py`. JAX's own callbacks
// crash in code that a custom partitioner has lowered.
#include <cstdint>

#include "xla/ffi/api/c_api.h"

// Takes the call's one attribute, and the addresses of its operands and results. Returns an error.
using Callback = const char* (*)(int64_t, void**);
static Callback callback;

extern "C" void set_callback(Callback to) { callback = to; }

extern "C" XLA_FFI_Error* call_python(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    auto* own = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    own->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                        XLA_FFI_API_MINOR};
    own->traits = 0;
    return nullptr;
  }
  void* addresses[512];
  void** next = addresses;
  const auto data = [](void* buffer) { return static_cast<XLA_FFI_Buffer*>(buffer)->data; };
  for (int64_t i = 0; i < frame->args.size; ++i) *next++ = data(frame->args.args[i]);
  for (int64_t i = 0; i < frame->rets.size; ++i) *next++ = data(frame->rets.rets[i]);
  const void* key = static_cast<XLA_FFI_Scalar*>(frame->attrs.attrs[0])->value;
  const char* message = callback(*static_cast<const int64_t*>(key), addresses);
  if (!message) return nullptr;
  XLA_FFI_Error_Create_Args error = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message,
                                     XLA_FFI_Error_Code_INTERNAL};
  return frame->api->XLA_FFI_Error_Create(&error);
}
