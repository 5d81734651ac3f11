// A doubly linked list of entries, from newest to oldest. Nothing here locks or commits.
#pragma once

#include "core/store/entry.h"

namespace servecore {

struct ListEnds {
  Ref newest;
  Ref oldest;
};

template <Links Entry::* kLinks>
class EntryList {
 public:
  EntryList(Base base, ListEnds& ends) : base_(base), ends_(&ends) {}

  [[nodiscard]] Ref oldest() const { return ends_->oldest; }

  void push(Ref entry) {
    base_.set(links(entry).newer, kNone);
    base_.set(links(entry).older, ends_->newest);
    base_.set(ends_->newest == kNone ? ends_->oldest : links(ends_->newest).newer, entry);
    base_.set(ends_->newest, entry);
  }

  void remove(Ref entry) {
    const auto [newer, older] = links(entry);
    base_.set(newer == kNone ? ends_->newest : links(newer).older, older);
    base_.set(older == kNone ? ends_->oldest : links(older).newer, newer);
  }

  void renew(Ref entry) {
    if (ends_->newest == entry) return;
    remove(entry);
    push(entry);
  }

 private:
  [[nodiscard]] Links& links(Ref entry) const { return base_.at<Entry>(entry).*kLinks; }

  Base base_;
  ListEnds* ends_;
};

using ModelList = EntryList<&Entry::by_model>;

}  // namespace servecore
