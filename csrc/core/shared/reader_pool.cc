#include "core/shared/reader_pool.h"

#include <optional>
#include <span>
#include <utility>

namespace servecore {

ReaderPool::ReaderPool(const ReaderTable& table, ProcessLocks* locks)
    : table_(&table), locks_(locks) {
  static std::atomic<std::size_t> pools = 0;
  tag_ = pools++ % usual_.size();
}

[[gnu::noinline]] ReaderPool::Handle* ReaderPool::borrow_any() {
  std::uint8_t& usual = usual_[tag_];
  for (std::uint32_t i = 0; i < count_; ++i) {
    if (!(*handles_)[i].try_borrow(&usual)) continue;
    usual = i;
    return &(*handles_)[i];
  }

  const std::scoped_lock lock(mutex_);
  const std::uint32_t count = count_;
  if (count == handles_->size() || count == table_->capacity()) return nullptr;
  const std::optional<std::uint32_t> number =
      locks_ == nullptr ? count : locks_->take(ProcessLocks::Kind::kReader, table_->capacity());
  if (!number) return nullptr;
  Handle& added = (*handles_)[count];
  added.reader_ = &table_->activate(*number);
  added.thread_ = &usual;
  count_ = count + 1;
  usual = count;
  return &added;
}

void ReaderPool::clear_dead_hazards() {
  if (locks_ == nullptr) return;
  const std::span<Reader> readers = table_->active();
  for (std::uint32_t number = 0; number < readers.size(); ++number) {
    if (!readers[number].is_reading()) continue;
    locks_->if_dead(ProcessLocks::Kind::kReader, number, [&] { readers[number].clear_hazards(); });
  }
}

void ReaderPool::after_fork_in_child() {
  const std::span<Handle> handles = std::span(*handles_).first(count_);
  if (locks_ == nullptr) {
    // Only the thread that forked exists in the child.
    for (Handle& handle : handles) {
      if (handle.thread_ != &usual_[tag_]) handle.give_back();
    }
  } else if (!handles.empty()) {
    // The Readers are still the parent's. A lookup that was in progress must not write to them.
    static Reader detached;
    for (Handle& handle : handles) handle.reader_ = &detached;
    inherited_.push_back(std::exchange(handles_, std::make_unique<Handles>()));
    count_ = 0;
  }
  mutex_.unlock();
}

}  // namespace servecore
