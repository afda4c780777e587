// Follows autograd nodes from creation to death, without ever holding one alive.
#pragma once

#include <torch/csrc/autograd/graph_task.h>
#include <torch/version.h>

#include "saved.h"

namespace gradtrace {

// The running node of a thread's backward pass; evaluations nest when a node calls backward itself.
struct Evaluation {
  uint64_t outer_node;
  int exceptions;  // in flight at its start
  bool releases;
};
struct Backward {
  static constexpr int kDeepest = 64;  // the engine moves to another thread before this
  Evaluation evaluations[kDeepest];
  int depth;
  bool keeps_graph;  // as given to the innermost call of backward
};
inline thread_local Backward backward;

// A pre-hook that does nothing to the gradients. The node destroys it, which tells of the node's
// death. A post-hook would make the engine keep a node's inputs longer, and so raise the peak.
class Watch final : public torch::autograd::FunctionPreHook {
 public:
  explicit Watch(Node* watched) : node(watched) {}
  ~Watch() override;

  torch::autograd::variable_list operator()(const torch::autograd::variable_list& gradients) override;

  // Compiled autograd refuses hooks that lack this. It was not const before PyTorch 2.7.
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 7
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) override { compiled(); }
#else
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override { compiled(); }
#endif

  static void* operator new(size_t);
  static void operator delete(void*);

  Node* const node;
  uint64_t id = 0;
  uint32_t stack = 0;
  uint32_t generation = 0;  // a node may outlive a recording, or be inherited by a fork
  Watch *older = nullptr, *newer = nullptr;

 private:
  void compiled() const;
};

class Nodes {
 public:
  size_t live_count = 0;

  // Returns a node's watch in this recording, or null.
  Watch* watch_of(Node* node) const {
    Watch* watch = any_watch_of(node);
    return watch && is_current(watch) ? watch : nullptr;
  }

  bool is_current(const Watch* watch) const { return watch->generation == generation_; }

  template <class Visit>
  void each(Visit&& visit) const {
    for (Watch* watch = oldest_; watch; watch = watch->newer) visit(*watch);
  }

  // Records the nodes under top that are not yet known. Those that hold Python objects are
  // passed to needs_python, since what is in them can only be read with the GIL.
  template <class NeedsPython>
  void discover(Node* top, bool just_made, NeedsPython&& needs_python) {
    if (!top || watch_of(top)) return;
    found_.clear();
    attach(top);
    for (size_t i = 0; i < found_.size(); i++) {
      each_next_node(found_[i]->node, [&](Node* next) {
        if (!watch_of(next)) attach(next);
      });
    }
    // Accumulators have the highest sequence number, which adding one wraps to the lowest.
    std::sort(found_.begin(), found_.end(),
              [](Watch* a, Watch* b) { return a->node->sequence_nr() + 1 < b->node->sequence_nr() + 1; });
    uint32_t stack = just_made ? current_stack() : 0;
    int64_t now = nanoseconds();
    for (Watch* watch : found_) {
      watch->id = ++latest_id_;
      watch->stack = stack;
      link(watch);
      announce(*watch, now);
    }
    for (Watch* watch : found_) {
      if (describe(*watch, now)) needs_python(watch->node);
    }
  }

  // The same, for a caller that holds the GIL.
  void discover_with_gil(Node* top, bool just_made) {
    discover(top, just_made, [&](Node* node) { describe_python(node); });
  }

  // Records what a node retains through Python objects. It needs the GIL.
  void describe_python(Node* node) {
    Watch* watch = watch_of(node);
    if (!watch || !kHeapIsReadable) return;
    int64_t now = nanoseconds();
    auto retain_in = [&](PyObject* value, std::string_view name, uint8_t flags) {
      each_tensor_in(value, [&](TensorImpl* tensor) { retain(*watch, name, tensor, flags, Python::readable, now); });
    };
    auto retain_wrapped = [&](std::string_view name, TensorImpl* tensor, uint8_t flags) {
      if (is_wrapper(tensor)) retain(*watch, name, tensor, flags, Python::readable, now);
    };
    PyObject* previous_inputs = nullptr;
    each_saved(node, [&](const char* name, const SavedVariable& saved) {
      retain_wrapped(name, impl_of(saved.data_), 0);
      Packed packed = packed_in(saved);
      retain_in(packed.data, name, 0);
      PyObject* inputs = checkpoint_inputs(packed.unpack);
      if (inputs != std::exchange(previous_inputs, inputs)) retain_in(inputs, "checkpoint input", 0);
    });
    each_lasting(node,
                 [&](std::string_view name, TensorImpl* tensor) { retain_wrapped(name, tensor, kRetainLasting); });
    if (PyObject* ctx = ctx_of(node)) {
      each_attribute(
          ctx, [&](PyObject* name, PyObject* value) { retain_in(value, Text() << "ctx." << name, kRetainLasting); });
    }
  }

  void announce(const Watch& watch, int64_t now) {
    Record record = about(Kind::node, watch.id, now);
    record.name = name_of(watch.node);
    record.stack = watch.stack;
    output.emit(record);
  }

  // Records a node's edges and retains, and returns whether describe_python would find more.
  bool describe(const Watch& watch, int64_t now) {
    each_next_node(watch.node, [&](Node* next) {
      Record record = about(Kind::edge, watch.id, now);
      if (Watch* target = watch_of(next)) record.ref = target->id, output.emit(record);
    });
    bool has_python = ctx_of(watch.node);
    auto hold = [&](std::string_view name, TensorImpl* tensor, uint8_t flags) {
      has_python |= is_wrapper(tensor);
      retain(watch, name, tensor, flags, Python::untouched, now);
    };
    each_saved(watch.node, [&](const char* name, const SavedVariable& saved) {
      has_python |= saved.hooks_ != nullptr;
      hold(name, impl_of(saved.data_), 0);
    });
    each_lasting(watch.node, [&](std::string_view name, TensorImpl* tensor) { hold(name, tensor, kRetainLasting); });
    return has_python;
  }

  static Record about(Kind kind, uint64_t id, int64_t now = 0) {
    Record record{kind};
    record.id = id;
    record.time = now;
    return record;
  }

  // Starts afresh. Watches that remain on nodes become stale, and are taken up again if met.
  void reset() {
    generation_++;
    oldest_ = newest_ = nullptr;
    latest_id_ = live_count = 0;
  }

  void* allocate_watch() {
    if (!spare_) {
      constexpr size_t kWatchesPerSlab = 1024;
      auto* slab = static_cast<char*>(map_pages(kWatchesPerSlab * sizeof(Watch)));
      for (size_t i = 0; i < kWatchesPerSlab; i++) spare_ = new (slab + i * sizeof(Watch)) Spare{spare_};
    }
    return std::exchange(spare_, spare_->next);
  }

  void died(Watch* watch) {
    if (is_current(watch) && watch->id) {
      (watch->older ? watch->older->newer : oldest_) = watch->newer;
      (watch->newer ? watch->newer->older : newest_) = watch->older;
      live_count--;
      if (recording) output.emit(about(Kind::node_death, watch->id));
    }
  }

  void free_watch(void* memory) { spare_ = new (memory) Spare{spare_}; }

 private:
  struct Spare {
    Spare* next;
  };

  static Watch* any_watch_of(Node* node) {
    for (const auto& hook : node->pre_hooks()) {
      if (auto* candidate = hook.get(); candidate && &typeid(*candidate) == &typeid(Watch))
        return static_cast<Watch*>(candidate);
    }
    return nullptr;
  }

  static bool is_wrapper(TensorImpl* tensor) {
    return tensor && is_python_subclass(tensor) && !own_block_of(tensor).bits;
  }

  void attach(Node* node) {
    Watch* watch = any_watch_of(node);
    if (!watch) node->add_pre_hook(std::unique_ptr<Watch>(watch = new Watch(node)));
    watch->generation = generation_;
    watch->id = 0;
    found_.push_back(watch);
  }

  void link(Watch* watch) {
    watch->newer = nullptr;
    watch->older = std::exchange(newest_, watch);
    (watch->older ? watch->older->newer : oldest_) = watch;
    live_count++;
  }

  void retain(const Watch& watch, std::string_view name, TensorImpl* tensor, uint8_t flags, Python python,
              int64_t now) {
    each_block(tensor, python, [&](BlockKey block) {
      Record record = about(Kind::retain, watch.id, now);
      record.device = block.device();
      record.ref = block.address();
      record.name = output.string(name);
      record.flags = flags;
      output.emit(record);
    });
  }

  Vector<Watch*> found_;
  Watch *oldest_ = nullptr, *newest_ = nullptr;
  Spare* spare_ = nullptr;
  uint64_t latest_id_ = 0;
  uint32_t generation_ = 1;
};

inline Nodes& nodes = immortal<Nodes>();

inline void* Watch::operator new(size_t) { return nodes.allocate_watch(); }

inline void Watch::operator delete(void* memory) {
  locked([&] { nodes.free_watch(memory); });
}

inline Watch::~Watch() {
  locked([&] { nodes.died(this); });
}

// The engine releases a node's saved variables after running it, and only if it did not throw,
// so the event waits for the end of the evaluation.
inline torch::autograd::variable_list Watch::operator()(const torch::autograd::variable_list& gradients) {
  if (backward.depth > 0 && backward.depth <= Backward::kDeepest && nodes.is_current(this)) {
    activity.node = id;
    backward.evaluations[backward.depth - 1].releases = !torch::autograd::get_current_graph_task_keep_graph();
  }
  return gradients;
}

inline void Watch::compiled() const {
  if (backward.keeps_graph) return;
  record_with([&] {
    if (nodes.is_current(this)) output.emit(Nodes::about(Kind::release, id));
  });
}

// Overloads that take a long are for the releases whose nodes are not in a shared_ptr.
template <class AnyNode>
auto try_pin(AnyNode* node, int) -> decltype(node->weak_from_this().lock()) {
  return node->weak_from_this().lock();
}
template <class AnyNode>
auto try_pin(AnyNode* node, long) {
  c10::weak_intrusive_ptr<AnyNode> borrowed{c10::intrusive_ptr<AnyNode>()};
  borrowed.target_ = node;
  auto pin = borrowed.lock();
  borrowed.target_ = nullptr;
  return pin;
}

// Keeps the live nodes from being destroyed, by another thread, while a census reads them.
// It is made with the GIL and the lock, and must be dropped after the lock.
class PinnedNodes {
 public:
  void pin_all() {
    pins_.reserve(nodes.live_count);
    nodes.each([&](Watch& watch) {
      if (auto pin = try_pin(watch.node, 0)) pins_.push_back(std::move(pin));
    });
  }

  template <class Visit>
  void each(Visit&& visit) const {
    for (const auto& pin : pins_) visit(pin.get());
  }

 private:
  Vector<decltype(try_pin(static_cast<Node*>(nullptr), 0))> pins_;
};

}  // namespace gradtrace
