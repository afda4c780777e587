// The PyTorch probe: a Python extension that writes a process's memory events to `record`.
// Its headers are compiled here as one unit, since PyTorch's own take most of the build's time.
//
// It is a guest. It holds no tensor or node beyond a census, runs none of the program's code, and
// on any failure turns itself off. output.h has the rules of its lock.
#include <Python.h>
#include <pthread.h>

#include "operators.h"

namespace gradtrace {

int at_pending_call(void*) {
  locked([] { pace.answered(); });
  at_safe_point(Occasion::pending_call);
  return 0;
}

// The request's ref is what the device had free, and moves to make room for the running node.
void at_out_of_memory(Record request) {
  if (!recording || holds_lock) return;
  auto write = [&] {
    Text device_free;
    device_free.number(request.ref);
    describe_request(request);
    output.emit(request, device_free);
  };
  // A kernel's worker thread may be awaited by one that holds the GIL.
  if (!PyGILState_GetThisThreadState()) return record_with(write);
  Gil gil;
  at_safe_point(Occasion::out_of_memory, write);
}

namespace {

// Forgets everything, for a new ring. The weak references that roles held are left to the process.
void reset(int64_t started) {
  output.reset();
  nodes.reset();
  stacks = {};
  blocks = {};
  pace = {};
  roles = {};
  steps = {};
  node_types = {};
  cpu_feed::pinned_by_context = {};
  latest_backward_stack = 0;
  safe_points = {};
  safe_points.started = started;
}

// A forked child gets a ring of its own at its first event, so one that only calls exec costs nothing.
void install_fork_handlers() {
  pthread_atfork([] { probe_lock.lock(); }, [] { probe_lock.unlock(); },
                 [] {
                   output.ring.forget();
                   output.forked_from = getppid();
                   evaluating = backward.depth;
                   cuda_feed::is_attached = false;  // another thread may have held its allocator's lock
                   reset(nanoseconds());
                   probe_lock.unlock();
                 });
}

void finish() {
  at_safe_point(Occasion::end, [] {
    output.emit({Kind::exit});
    recording = false;
    output.ring.close();
  });
}

// multiprocessing's workers leave through os._exit, which runs no exit handler.
void* real_exit;
PyObject* exit_at_once(PyObject* module, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  finish();
  return reinterpret_cast<decltype(&exit_at_once)>(real_exit)(module, arguments, count, keywords);
}

// torch.cuda and torch.accelerator each have one, with calling conventions that vary by release. Arguments
// that a convention lacks are junk that is passed on and never read.
void* real_empty_cache[2];
template <int which>
PyObject* empty_cache(PyObject* self, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  record_with([] {
    Record record{Kind::empty_cache};
    record.stack = current_stack();
    output.emit(record);
  });
  return reinterpret_cast<decltype(&empty_cache<which>)>(real_empty_cache[which])(self, arguments, count, keywords);
}

// Redirects a built-in if it has one of the calling conventions that its replacement was written for.
template <class Replacement>
PyCFunction redirect(PyObject* builtin, Replacement replacement, std::initializer_list<int> conventions) {
  PyMethodDef* method = definition_of(builtin);
  if (!method) return nullptr;
  int convention = method->ml_flags & ~(METH_CLASS | METH_STATIC);
  if (std::find(conventions.begin(), conventions.end(), convention) == conventions.end()) return nullptr;
  return redirect_builtin(method, reinterpret_cast<void*>(replacement));
}

PyObject* install(PyObject*, PyObject* arguments, PyObject* keywords) {
  static const char* parameters[] = {"tensor",    "storage",      "cpp_node",         "module",
                                     "optimizer", "module_call",  "optimizer_step",   "library_folders",
                                     "apply",     "run_backward", "cuda_empty_cache", "accelerator_empty_cache",
                                     "exit",      nullptr};
  PyObject *apply, *run_backward, *cuda_empty_cache, *accelerator_empty_cache, *os_exit;
  if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "OOOOOOOOOOOOO", const_cast<char**>(parameters), &known.tensor,
                                   &known.storage, &known.cpp_node, &known.module, &known.optimizer, &known.module_call,
                                   &known.optimizer_step, &known.library_folders, &apply, &run_backward,
                                   &cuda_empty_cache, &accelerator_empty_cache, &os_exit)) {
    return nullptr;
  }
  for (PyObject* kept : {known.module_call, known.optimizer_step, known.library_folders}) Py_INCREF(kept);
  intern_names();
  operators::real_apply = redirect(apply, operators::apply, {METH_VARARGS, METH_VARARGS | METH_KEYWORDS});
  operators::real_run_backward = redirect(run_backward, operators::run_backward, {METH_VARARGS | METH_KEYWORDS});
  auto conventions = {METH_NOARGS, METH_VARARGS | METH_KEYWORDS, METH_FASTCALL | METH_KEYWORDS};
  real_empty_cache[0] = reinterpret_cast<void*>(redirect(cuda_empty_cache, empty_cache<0>, conventions));
  real_empty_cache[1] = reinterpret_cast<void*>(redirect(accelerator_empty_cache, empty_cache<1>, conventions));
  real_exit = reinterpret_cast<void*>(redirect(os_exit, exit_at_once, {METH_FASTCALL | METH_KEYWORDS}));
  operators::skip_inner_operators();
  cpu_feed::install();
  host_sample::install();
  install_fork_handlers();
  Py_RETURN_NONE;
}

void give_notices() {
  cpu_feed::give_notices();
  host_sample::give_notices();
  if (!kHeapIsReadable) output.notice("holders and roles are not recorded on a Python without the GIL");
  if (!operators::real_apply) output.notice("Python Functions' nodes are recorded late on this release of PyTorch");
  if (!operators::real_run_backward) output.notice("calls of backward are not recorded on this release of PyTorch");
}

PyObject* start(PyObject*, PyObject* arguments) {
  const char *address, *introduction;
  long long started;
  int midway;
  if (!PyArg_ParseTuple(arguments, "ssLp", &address, &introduction, &started, &midway)) return nullptr;
  locked([&] {
    output.ring.close();
    output.ring.set_address(address);
    output.introduction.assign(introduction, introduction + strlen(introduction));
    output.forked_from = 0;
    reset(started);
    safe_points.began_midway = midway;
    recording = true;
    if (output.open()) give_notices();
  });
  if (recording) operators::observe();
  return PyBool_FromLong(recording);
}

PyObject* stop(PyObject*, PyObject*) {
  finish();
  Py_RETURN_NONE;
}

PyObject* stop_observing(PyObject*, PyObject*) {
  operators::stop_observing();
  Py_RETURN_NONE;
}

PyObject* is_recording(PyObject*, PyObject*) { return PyBool_FromLong(recording); }

PyObject* after_fork(PyObject*, PyObject*) {
  record_with([] { output.open(); });
  Py_RETURN_NONE;
}

PyObject* attach_cuda(PyObject*, PyObject*) {
  try {
    cuda_feed::attach();
  } catch (const std::exception& failure) {
    record_with([&] { output.notice(Text() << "device memory is not recorded: " << failure.what()); });
  }
  Py_RETURN_NONE;
}

PyObject* take_census(PyObject*, PyObject*) {
  at_safe_point(Occasion::request);
  Py_RETURN_NONE;
}

PyObject* step(PyObject*, PyObject*) {
  record_with([] { steps.is_manual = true; });
  end_step();
  Py_RETURN_NONE;
}

template <Kind kind>
PyObject* write_text(PyObject*, PyObject* text) {
  Py_ssize_t size;
  const char* bytes = PyUnicode_AsUTF8AndSize(text, &size);
  if (!bytes) return nullptr;
  record_with([&] {
    Record record{kind};
    record.time = nanoseconds();
    if (kind == Kind::mark) record.stack = current_stack();
    std::string_view view(bytes, size);
    kind == Kind::mark ? output.emit(record, view) : output.define(record, view);
  });
  Py_RETURN_NONE;
}

PyObject* malloc_library(PyObject*, PyObject*) { return PyUnicode_DecodeFSDefault(host_sample::malloc_library()); }

PyMethodDef methods[] = {
    {"install", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(install)), METH_VARARGS | METH_KEYWORDS, nullptr},
    {"start", start, METH_VARARGS, nullptr},
    {"stop", stop, METH_NOARGS, nullptr},
    {"stop_observing", stop_observing, METH_NOARGS, nullptr},
    {"is_recording", is_recording, METH_NOARGS, nullptr},
    {"after_fork", after_fork, METH_NOARGS, nullptr},
    {"attach_cuda", attach_cuda, METH_NOARGS, nullptr},
    {"take_census", take_census, METH_NOARGS, nullptr},
    {"step", step, METH_NOARGS, nullptr},
    {"mark", write_text<Kind::mark>, METH_O, nullptr},
    {"notice", write_text<Kind::notice>, METH_O, nullptr},
    {"describe", write_text<Kind::environment>, METH_O, nullptr},
    {"malloc_library", malloc_library, METH_NOARGS, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_gradtrace_probe", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace gradtrace

PyMODINIT_FUNC PyInit__gradtrace_probe() {
  PyObject* module = PyModule_Create(&gradtrace::definition);
#ifdef Py_GIL_DISABLED
  if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
  return module;
}
