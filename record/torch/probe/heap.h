// The graph of who refers to whom: Python objects, tensors, autograd nodes and blocks.
// Building it needs the GIL, runs none of the program's code, and touches no object's reference count.
//
// A tensor and its Python wrapper are one vertex, as are a node and its ctx. Each pair keeps the
// other half alive, and as two vertices they would look like a cycle.
#pragma once

#include <torch/csrc/Storage.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_hook.h>

#include "cpu_feed.h"
#include "nodes.h"
#include "numpy_array.h"

namespace gradtrace {

class Heap {
 public:
  using Index = uint32_t;
  static constexpr Index kRoot = 0;  // also "no vertex", since nothing refers to the root

  enum class Sort : uint8_t {
    root,
    globals,
    frame,
    outside,
    object,
    array,
    storage,
    module,
    optimizer,
    tensor,
    node,
    block
  };

  struct Vertex {
    void* address;  // a PyObject, frame, TensorImpl, Node or block key
    Index first_edge;
    Sort sort;
    bool is_users = false;  // of globals: they belong to the user's code
    bool reached = false;
  };

  struct Options {
    bool partial;         // walk only from running frames and the user's modules
    bool takes_up_nodes;  // no other thread can be halfway through making one
  };

  bool is_partial;  // as asked, or because the heap was too large
  Vector<Vertex> vertices;
  Table<PyObject*> module_names;  // by globals
  Table<uint32_t> frame_stacks;

  Heap(const PinnedNodes& pinned, Options options) : is_partial(options.partial), options_(options) {
    vertices.reserve(1 << 12);
    edges_.reserve(1 << 13);
    pinned.each([&](Node* node) { admit(node); });
    add(nullptr, Sort::root);
    outside_ = add(&outside_, Sort::outside);
    add_scopes();
    expand();
    if (!is_partial) {
      gt_tracked_objects(add_tracked, this);
      pinned.each([&](Node* node) { vertex_of(node); });
      expand();
      find_outside_holders();
    }
    mark_reached();
  }

  static bool is_scope(Sort sort) { return sort == Sort::globals || sort == Sort::frame || sort == Sort::outside; }
  static bool is_python(Sort sort) { return sort >= Sort::object && sort <= Sort::optimizer; }

  PyObject* object(Index v) const { return static_cast<PyObject*>(vertices[v].address); }

  template <class Visit>
  void each_edge(Index v, Visit&& visit) const {
    if (v == kRoot || v == outside_) {
      for (Index target : v == kRoot ? scopes_ : held_outside_) visit(target);
      return;
    }
    Index end = v + 1 < vertices.size() ? vertices[v + 1].first_edge : edges_.size();
    for (Index i = vertices[v].first_edge; i < end; i++) visit(edges_[i]);
  }

  // Returns the vertex of an object, tensor, node or block, adding it while the walk is on.
  Index vertex_of(PyObject* object) {
    if (!object || is_atom(object) || is_row_of_atoms(object)) return kRoot;
    if (Index* v = index_.find(key_of(object))) return *v;
    switch (Sort sort = sort_of(Py_TYPE(object))) {
      case Sort::root:
        return kRoot;
      case Sort::tensor:
        return vertex_of(impl_of(object));
      case Sort::node:
        return vertex_of(reinterpret_cast<torch::autograd::THPCppFunction*>(object)->cdata.get());
      default:
        if (Node** node = node_by_ctx_.find(key_of(object))) return vertex_of(*node);
        // A static type has the collector's flag for its subclasses' sake, and must not be traversed.
        if (PyType_Check(object) && !is_worth_walking(reinterpret_cast<PyTypeObject*>(object))) return kRoot;
        if (sort == Sort::object && vertices.size() > kMostVertices) return is_partial = true, kRoot;
        return add(object, sort);
    }
  }

  Index vertex_of(TensorImpl* tensor) { return tensor ? find_or_add(tensor, Sort::tensor) : kRoot; }

  Index vertex_of(BlockKey block) {
    constexpr uint64_t kBlockTag = 1ULL << 55;  // apart from an object at the same address
    if (!block.bits) return kRoot;
    if (Index* v = index_.find(block.bits | kBlockTag)) return *v;
    return add(reinterpret_cast<void*>(block.bits), Sort::block, block.bits | kBlockTag);
  }

  Index vertex_of(Node* node) {
    if (!node) return kRoot;
    if (!readable_nodes_.find(key_of(node))) {
      if (!options_.takes_up_nodes || finished_) return kRoot;
      if (!nodes.watch_of(node)) take_up(node);
      admit(node);
    }
    return find_or_add(node, Sort::node);
  }

  // Visits the references of a tensor or a node that Python's collector does not know of.
  template <class Visit>
  void each_native_reference(Index v, Visit&& visit) {
    void* address = vertices[v].address;
    if (vertices[v].sort == Sort::tensor) {
      auto* tensor = static_cast<TensorImpl*>(address);
      if (!finished_) cpu_feed::take_up_earlier(storage_of(tensor));
      visit("", vertex_of(own_block_of(tensor)));
      visit(".grad_fn", vertex_of(grad_fn_of(tensor)));
      visit(".grad", vertex_of(grad_of(tensor)));
      visit("._base", vertex_of(base_of(tensor)));
      each_part(tensor, [&](TensorImpl* part) { visit("", vertex_of(part)); });
      each_tensor_hook(autograd_of(tensor), visit);
    } else if (vertices[v].sort == Sort::node) {
      each_node_reference(static_cast<Node*>(address), visit);
    } else if (vertices[v].sort == Sort::storage) {
      StorageImpl* storage = THPStorage_Unpack(object(v)).storage_impl_.get();
      if (!finished_) cpu_feed::take_up_earlier(storage);
      visit("", vertex_of(block_of(storage)));
    } else if (vertices[v].sort == Sort::array) {
      each_array_reference(reinterpret_cast<NumPyArray*>(address), visit);
    } else if (vertices[v].sort == Sort::object) {
      if (const SavedVariable* saved = saved_variable_in(object(v))) each_saved_reference("", *saved, visit);
    }
  }

  // Returns the Python half of a vertex, or null.
  PyObject* python_half(Index v) const {
    const Vertex& vertex = vertices[v];
    if (vertex.sort == Sort::tensor) return wrapper_of(static_cast<TensorImpl*>(vertex.address));
    if (vertex.sort == Sort::node) return ctx_of(static_cast<Node*>(vertex.address));
    return is_python(vertex.sort) || vertex.sort == Sort::globals ? object(v) : nullptr;
  }

 private:
  // A census must not be what runs a job out of memory. One this large takes about 150 MB.
  static constexpr size_t kMostVertices = 2'000'000;

  static bool is_atom(PyObject* object) {
    return PyUnicode_CheckExact(object) || PyFloat_CheckExact(object) || PyLong_CheckExact(object) ||
           PyBytes_CheckExact(object) || object == Py_None || PyBool_Check(object);
  }

  // A data set may be millions of these. They lead nowhere, so they get no vertex.
  static bool is_row_of_atoms(PyObject* object) {
    constexpr Py_ssize_t kLongestRow = 128;
    if (PyDict_CheckExact(object) && PyDict_GET_SIZE(object) <= kLongestRow) {
      PyObject *key, *value;
      for (Py_ssize_t position = 0; PyDict_Next(object, &position, &key, &value);) {
        if (!is_atom(key) || !is_atom(value)) return false;
      }
      return true;
    }
    if (!(PyList_CheckExact(object) || PyTuple_CheckExact(object)) || Py_SIZE(object) > kLongestRow) return false;
    PyObject** elements = PySequence_Fast_ITEMS(object);
    return std::all_of(elements, elements + Py_SIZE(object),
                       [](PyObject* element) { return !element || is_atom(element); });
  }

  template <class Visit>
  void each_array_reference(const NumPyArray* array, Visit& visit) {
    visit(array->tensor_below() ? "._base" : ".base", vertex_of(array->base));
    if (!array->holds_objects()) return;
    for (Py_ssize_t i = 0, count = array->size(); i < count; i++) visit("[*]", vertex_of(array->data[i]));
  }

  // The same dict of hooks is held by a tensor's wrapper, by the tensor and by its node.
  template <class Hook, class AnyHook, class Visit>
  void visit_python_hook(const std::unique_ptr<AnyHook>& any, std::string_view type_name, Visit& visit) {
    AnyHook* hook = any.get();  // PyTorch does not export these types' RTTI, so they go by name
    if (hook && contains(typeid(*hook).name(), type_name)) visit(".hooks", vertex_of(static_cast<Hook*>(hook)->dict));
  }

  template <class Visit>
  void each_tensor_hook(AutogradMeta* meta, Visit& visit) {
    using namespace torch::autograd;
    if (!meta) return;
    for (const auto& hook : meta->hooks_)
      visit_python_hook<PyFunctionTensorPreHook>(hook, "PyFunctionTensorPreHook", visit);
    visit_python_hook<PyFunctionTensorPostAccGradHooks>(meta->post_acc_grad_hooks_, "PyFunctionTensorPostAccGradHooks",
                                                        visit);
  }

  template <class Visit>
  void each_saved_reference(std::string_view name, const SavedVariable& saved, Visit& visit) {
    visit(name, vertex_of(impl_of(saved.data_)));
    Packed packed = packed_in(saved);
    for (PyObject* held : {packed.data, packed.pack, packed.unpack}) visit(name, vertex_of(held));
  }

  template <class Visit>
  void each_node_reference(Node* node, Visit& visit) {
    using namespace torch::autograd;
    each_next_node(node, [&](Node* next) { visit(".next_functions", vertex_of(next)); });
    each_saved(node, [&](const char* name, const SavedVariable& saved) {
      each_saved_reference(Text() << "._saved_" << name, saved, visit);
    });
    each_lasting(node,
                 [&](std::string_view name, TensorImpl* tensor) { visit(Text() << "." << name, vertex_of(tensor)); });
    for (const auto& hook : node->pre_hooks_) visit_python_hook<PyFunctionPreHook>(hook, "PyFunctionPreHook", visit);
    for (const auto& hook : node->post_hooks_) visit_python_hook<PyFunctionPostHook>(hook, "PyFunctionPostHook", visit);
    for (const auto& hook : node->tensor_pre_hooks_) {
      visit_python_hook<PyFunctionTensorPreHook>(hook, "PyFunctionTensorPreHook", visit);
    }
  }

  Index add(void* address, Sort sort, uint64_t key = 0) {
    if (finished_) return kRoot;
    if (address) index_[key ? key : key_of(address)] = vertices.size();
    vertices.push_back({address, 0, sort});
    return vertices.size() - 1;
  }

  Index find_or_add(void* address, Sort sort) {
    Index* v = index_.find(key_of(address));
    return v ? *v : add(address, sort);
  }

  void admit(Node* node) {
    readable_nodes_[key_of(node)] = true;
    if (PyObject* ctx = ctx_of(node)) node_by_ctx_[key_of(ctx)] = node;
  }

  // Records a graph that was built before recording began. Its blocks must be known before its retains.
  void take_up(Node* top) {
    Vector<Node*> pending = {top};
    Table<bool> seen;
    auto take_up_tensor = [](TensorImpl* tensor) {
      if (tensor) cpu_feed::take_up_earlier(storage_of(tensor));
    };
    while (!pending.empty()) {
      Node* node = pending.back();
      pending.pop_back();
      admit(node);
      each_saved(node, [&](const char*, const SavedVariable& saved) { take_up_tensor(impl_of(saved.data_)); });
      each_lasting(node, [&](std::string_view, TensorImpl* tensor) { take_up_tensor(tensor); });
      each_next_node(node, [&](Node* next) {
        if (!nodes.watch_of(next) && !std::exchange(seen[key_of(next)], true)) pending.push_back(next);
      });
    }
    nodes.discover_with_gil(top, false);
  }

  // Sort::root stands for the types whose instances refer to nothing.
  Sort sort_of(PyTypeObject* type) {
    if (Sort* sort = sorts_.find(key_of(type))) return *sort;
    Sort sort = PyType_IS_GC(type) && type->tp_traverse ? Sort::object : Sort::root;
    if (!strcmp(type->tp_name, "torch._C._autograd.SavedTensor")) sort = Sort::object;
    if (type->tp_dealloc == known.cpp_node->tp_dealloc) sort = Sort::node;
    if (PyType_IsSubtype(type, known.tensor)) sort = Sort::tensor;
    if (PyType_IsSubtype(type, known.storage)) sort = Sort::storage;
    if (PyType_IsSubtype(type, known.module)) sort = Sort::module;
    if (PyType_IsSubtype(type, known.optimizer)) sort = Sort::optimizer;
    if (NumPyArray::is_type(type)) sort = Sort::array;
    return sorts_[key_of(type)] = sort;
  }

  bool is_worth_walking(PyTypeObject* type) {
    if (!PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE)) return false;
    if (!options_.partial) return true;
    PyObject* name = item(type->tp_dict, names.module);
    PyObject* module = name && PyUnicode_CheckExact(name) ? item(PyImport_GetModuleDict(), name) : nullptr;
    Index* globals = module && PyModule_Check(module) ? index_.find(key_of(PyModule_GetDict(module))) : nullptr;
    return globals && vertices[*globals].is_users;
  }

  static bool is_users_module(PyObject* name, PyObject* globals) {
    if (PyUnicode_CompareWithASCIIString(name, "__main__") == 0) return true;
    PyObject* file = item(globals, names.file);
    if (!file || !PyUnicode_CheckExact(file)) return false;
    bool is_library = false;
    each_element(known.library_folders, [&](Py_ssize_t, PyObject* folder) {
      is_library = is_library || PyUnicode_Tailmatch(file, folder, 0, PY_SSIZE_T_MAX, -1) == 1;
    });
    return !is_library;
  }

  void add_scopes() {
    each_item(PyImport_GetModuleDict(), [&](PyObject* name, PyObject* module) {
      PyObject* globals = PyUnicode_CheckExact(name) && PyModule_Check(module) ? PyModule_GetDict(module) : nullptr;
      if (!globals || index_.find(key_of(globals))) return;
      module_names[key_of(globals)] = name;
      scopes_.push_back(add(globals, Sort::globals));
      vertices.back().is_users = is_users_module(name, globals);
    });
    for (PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get()); thread;
         thread = PyThreadState_Next(thread)) {
      Calls calls(thread);
      for (int i = calls.size() - 1; i >= 0; i--) {
        // Before Python 3.11 a frame is an object, and may be reached as one too.
        scopes_.push_back(add(calls[i].frame, Sort::frame, key_of(calls[i].frame) | 1));
        frame_stacks[key_of(calls[i].frame)] = stacks.number(calls, 0, i);
      }
    }
    scopes_.push_back(outside_);
  }

  // The root alone refers to scopes: a function's __globals__ is no second way of holding them.
  void link(Index to) {
    if (to != kRoot && !is_scope(vertices[to].sort)) edges_.push_back(to);
  }

  void expand() {
    for (; expanded_ < vertices.size(); expanded_++) {
      Index v = expanded_;
      vertices[v].first_edge = edges_.size();
      Sort sort = vertices[v].sort;
      if (sort == Sort::globals && options_.partial && !vertices[v].is_users) continue;
      auto link_to = [&](auto, PyObject* value) { link(vertex_of(value)); };
      if (sort == Sort::frame) each_variable(vertices[v].address, link_to);
      each_native_reference(v, [&](std::string_view, Index target) { link(target); });
      PyObject* half = python_half(v);
      if (!half) continue;
      if (sort == Sort::tensor) {
        // A tensor's own tp_traverse reports nothing while C++ also holds the tensor.
        auto* wrapper = reinterpret_cast<THPVariable*>(half);
        for (PyObject* hooks : {wrapper->backward_hooks, wrapper->post_accumulate_grad_hooks}) link_to(0, hooks);
      }
      if (sort == Sort::tensor || sort == Sort::node) {
        link_to(0, gt_instance_dict(half));
        each_inline_attribute(half, link_to);
        each_slot(half, link_to);
      } else if (PyObject_IS_GC(half) && Py_TYPE(half)->tp_traverse) {
        Py_TYPE(half)->tp_traverse(half, link_expanding, this);
      }
    }
  }

  // A storage keeps its own wrapper alive, so a wrapper that nothing refers to holds nothing.
  static int add_tracked(PyObject* object, void* heap) {
    if (!is_instance(object, known.storage)) static_cast<Heap*>(heap)->vertex_of(object);
    return 1;
  }

  static int link_expanding(PyObject* target, void* context) {
    auto& heap = *static_cast<Heap*>(context);
    heap.link(heap.vertex_of(target));
    return 0;
  }

  // As in Python's collector, an object with more references than the graph has edges to it is held
  // from outside: by C code, or by the stack of an expression, such as a for loop's iterator.
  // Only such objects that no scope reaches are noted, so the others keep their Python names.
  void find_outside_holders() {
    mark_reached();
    Vector<Index> incoming(vertices.size());
    for (Index target : edges_) incoming[target]++;
    for (Index v = 0; v < vertices.size(); v++) {
      if (vertices[v].reached || !is_python(vertices[v].sort) || vertices[v].sort == Sort::storage) continue;
      if (Py_REFCNT(object(v)) > incoming[v]) held_outside_.push_back(v);
    }
  }

  void mark_reached() {
    finished_ = true;
    Vector<Index> pending = {kRoot, outside_};
    pending.reserve(vertices.size());
    vertices[kRoot].reached = true;
    while (!pending.empty()) {
      Index v = pending.back();
      pending.pop_back();
      each_edge(v, [&](Index target) {
        if (!std::exchange(vertices[target].reached, true)) pending.push_back(target);
      });
    }
  }

  Options options_;
  Table<Index> index_;
  Table<Sort> sorts_;
  Table<bool> readable_nodes_;
  Table<Node*> node_by_ctx_;
  Vector<Index> edges_, scopes_, held_outside_;
  Index outside_ = kRoot, expanded_ = 0;
  bool finished_ = false;
};

}  // namespace gradtrace
