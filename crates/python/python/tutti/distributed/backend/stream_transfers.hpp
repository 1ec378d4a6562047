// Sends and receives of GPU memory, on streams.
//
// A communicator's GPU calls run in order, so a receive would hold up a later send. As in PyTorch's backend for NCCL,
// a transfer outside a batch therefore takes a communicator of just its two ranks: here, one for each direction.
//
// Streams cannot match by sender. So each send also announces itself on the host, for a receive from any rank.
#pragma once
#include <future>
#include <map>

#include "group.hpp"

namespace tutti_torch {

// The tags of the backend's own messages.
constexpr int ANNOUNCEMENT_TAG = 0x74757400, OFFER_TAG = ANNOUNCEMENT_TAG + 1;

struct Transfer {
  Tensor tensor;
  bool sends;
  int peer;
};

class StreamTransfers {
 public:
  explicit StreamTransfers(std::shared_ptr<Group> group) : group_(std::move(group)) {}

  // They progress together, on the group's own communicator.
  c10::intrusive_ptr<Work> exchange(const Description& call, const std::vector<Transfer>& transfers) {
    std::lock_guard lock(group_->gpu_mutex);
    for (const Transfer& transfer : transfers) announce(transfer);
    return group_->on_gpu(call, body_of(transfers), true, transfers[0].tensor.device());
  }

  c10::intrusive_ptr<Work> between_pair(const Description& call, const Transfer& transfer, const cuda::Event* after) {
    std::lock_guard lock(group_->gpu_mutex);
    announce(transfer);
    const Link link(transfer.peer, transfer.sends);
    if (!pairs_.count(link)) connect(link, transfer.tensor.device());
    const Pair& pair = pairs_.at(link);
    // In a pair the sender is rank 0.
    return group_->on_side_stream(pair.comm, pair.side, call,
                                  body_of({{transfer.tensor, transfer.sends, transfer.sends}}), after);
  }

  // Has `post` make a receive from a rank that has a send for which there is none. Returns whether there was such a
  // rank.
  bool match_any_source(bool may_block, const std::function<void(int)>& post) {
    std::unique_lock turn(listening_, std::try_to_lock);
    if (!turn && !may_block) return false;
    if (!turn) turn.lock();
    for (;; group_->origin.comm->call(tutti_probe, TUTTI_ANY_SOURCE, ANNOUNCEMENT_TAG, nullptr)) {
      std::lock_guard lock(group_->gpu_mutex);
      hear_announcements();
      for (auto [peer, sends] : unreceived_)
        if (sends > 0) return post(peer), true;
      if (!may_block) return false;
    }
  }

 private:
  // A peer, and whether this rank is the one that sends.
  using Link = std::pair<int, bool>;

  struct Pair {
    SharedCommunicator comm;
    std::shared_ptr<cuda::SideStream> side;
  };

  // Each end of a link sends the other one. The sender's id counts.
  struct Offer {
    tutti_unique_id id;
    bool sends;
  };

  static Body body_of(std::vector<Transfer> transfers) {
    return [transfers = std::move(transfers)](const Communicator& comm, tutti_stream stream) {
      Buffers buffers;
      std::vector<tutti_transfer> sends, receives;
      for (const auto& [tensor, is_send, peer] : transfers) {
        const Elements elements(tensor);
        void* buffer = is_send ? const_cast<void*>(buffers.input(tensor)) : buffers.output(tensor);
        (is_send ? sends : receives).push_back({buffer, elements.count(tensor), elements.type, peer, 0});
      }
      comm.call(tutti_exchange, sends.data(), int(sends.size()), receives.data(), int(receives.size()), stream,
                nullptr);
      buffers.write_back();
    };
  }

  // A graph's replays go uncounted.
  void announce(const Transfer& transfer) {
    if (cuda::is_capturing(transfer.tensor.device())) return;
    if (transfer.sends) return void(group_->post(nothing_, true, transfer.peer, ANNOUNCEMENT_TAG));
    --unreceived_[transfer.peer];
    if (std::unique_lock turn(listening_, std::try_to_lock); turn) hear_announcements();
  }

  void hear_announcements() {
    const Communicator& comm = *group_->origin.comm;
    for (;;) {
      tutti_status status;
      int has_come = 0;
      comm.call(tutti_try_probe, TUTTI_ANY_SOURCE, ANNOUNCEMENT_TAG, &has_come, &status);
      if (!has_come) return;
      comm.call(tutti_receive, nullptr, 0, TUTTI_UINT8, status.source, ANNOUNCEMENT_TAG, nullptr, TUTTI_HOST, nullptr);
      ++unreceived_[status.source];
    }
  }

  // Waits for the peer to want this link too. Meanwhile it makes those that others want, since ranks may wait in a
  // ring.
  void connect(Link wanted, c10::Device device) {
    if (cuda::is_capturing(device))
      throw Error(TUTTI_INVALID_USAGE, "the first transfer between two ranks cannot be captured; make one beforehand");
    const Communicator& comm = *group_->origin.comm;
    auto offer = [&](Link link) {
      Offer own = {{}, link.second};
      comm.attempt([&] { return tutti_get_unique_id(&own.id); });
      comm.call(tutti_send, &own, sizeof own, TUTTI_UINT8, link.first, OFFER_TAG, TUTTI_HOST, nullptr);
      return own;
    };
    const Offer first = offer(wanted);
    std::map<Link, std::future<SharedCommunicator>> joining;
    while (!joining.count(wanted)) {
      Offer theirs;
      tutti_status status;
      comm.call(tutti_receive, &theirs, sizeof theirs, TUTTI_UINT8, TUTTI_ANY_SOURCE, OFFER_TAG, &status, TUTTI_HOST,
                nullptr);
      const Link link(status.source, !theirs.sends);
      const Offer own = link == wanted ? first : offer(link);
      joining[link] =
          std::async(std::launch::async, &StreamTransfers::join, this, link, own.sends ? own.id : theirs.id, device);
    }
    for (auto& [link, made] : joining)
      pairs_.emplace(link, Pair{made.get(), std::make_shared<cuda::SideStream>(device)});
  }

  SharedCommunicator join(Link link, tutti_unique_id id, c10::Device device) {
    const auto& members = group_->origin.comm->members;
    const Member own = members[group_->origin.rank], peer = members[link.first];
    auto pair = std::make_shared<Communicator>(nullptr, link.second ? std::vector{own, peer} : std::vector{peer, own});
    pair->join(id, link.second ? 0 : 1, group_->timeout());
    group_->adopt(pair);
    pair->call(tutti_comm_attach, int(device.index()));
    return pair;
  }

  const std::shared_ptr<Group> group_;
  const Tensor nothing_ = at::empty({0}, at::kByte);
  // Only its holder takes announcements, so that none is taken from a thread that waits for it.
  std::recursive_mutex listening_;
  // The group's lock for GPU calls guards these two.
  std::map<Link, Pair> pairs_;
  // For each peer, the sends that it has announced, less the receives that have been posted for it.
  std::map<int, int64_t> unreceived_;
};

// A receive from any rank. It goes on a stream once its caller finds that some rank has sent.
class AnySourceReceive : public Work {
 public:
  using Post = std::function<c10::intrusive_ptr<Work>(int source)>;

  AnySourceReceive(const Origin& origin, const Description& call, std::shared_ptr<StreamTransfers> transfers, Post post)
      : Work(origin, call), transfers_(std::move(transfers)), post_(std::move(post)) {}

  bool isCompleted() override { return match(false) && posted_->isCompleted(); }
  int sourceRank() const override { return source_; }

 protected:
  void follow() override { match(true), posted_->wait(); }

 private:
  bool match(bool may_block) {
    std::unique_lock lock(matching_, std::defer_lock);
    if (may_block) lock.lock();
    else if (!lock.try_lock()) return false;
    auto post = [&](int sender) { posted_ = post_(sender), source_ = sender, finish(); };
    return posted_ || transfers_->match_any_source(may_block, post);
  }

  const std::shared_ptr<StreamTransfers> transfers_;
  const Post post_;
  std::mutex matching_;
  c10::intrusive_ptr<Work> posted_;
  std::atomic<int> source_ = -1;
};

}  // namespace tutti_torch
