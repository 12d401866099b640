#ifndef SHOAL_BACKEND_TORCH_LAZY_VIEWS_H_
#define SHOAL_BACKEND_TORCH_LAZY_VIEWS_H_

namespace shoal::torch_adapter {

// Lets conjugated and negated views reach Shoal's backends as they are, from now on. Thread-safe.
//
// Torch's schemas for its collectives do not say which tensors are written. So its dispatcher hands
// a backend a resolved copy of any such view, and a result stored there is lost without a word.
// Calls bound for any other backend go through torch's own fallback, as before.
void PassLazyViewsThrough();

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_LAZY_VIEWS_H_
