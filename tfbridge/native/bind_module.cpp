#include "bind.h"
#include "crc32c.h"

NB_MODULE(_kernels, module) {
  using namespace tfbridge;
  nb::set_leak_warnings(false);  // a user's globals may hold a dataset at exit

  PyObject* fault_type = PyErr_NewException("tfbridge.native._kernels.Fault", nullptr, nullptr);
  module.attr("Fault") = nb::handle(fault_type);
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Fault& fault) {
          const nb::tuple details =
              nb::make_tuple(fault.row, fault.problem, fault.column, fault.found, fault.step);
          PyErr_SetObject(static_cast<PyObject*>(type), details.ptr());
        }
      },
      fault_type);

  module.def("has_avx2", has_avx2);
  module.def("has_avx512", has_avx512);
  module.def("has_hardware_crc", has_hardware_crc);
  bind_spans(module);
  bind_records(module);
  bind_storage(module);
  bind_parsing(module);
  bind_random(module);
  bind_sequences(module);
  bind_image(module);
  bind_decoding(module);
  bind_inflating(module);
  bind_clocks(module);
}
