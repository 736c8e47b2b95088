#include "mpi/world.hpp"

#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <map>
#include <mutex>
#include <numeric>
#include <thread>

namespace meshmul::mpi {
namespace {

/// MPI counts in ints, so a pair of ranks moves at most this in one collective.
constexpr size_t round_bytes = size_t{1} << 30;
/// What a rank that is ending offers to `agree`.
constexpr std::uint64_t goodbye = ~std::uint64_t{0};

using Requests = std::vector<MPI_Request>;

/// The bytes for one other rank, cut into rounds.
class Lane {
 public:
  void add(const Piece& piece) {
    for (size_t done = 0; done < piece.bytes;) {
      if (rounds_.empty() || rounds_.back().bytes == round_bytes) rounds_.emplace_back();
      Round& round = rounds_.back();
      const size_t length = std::min(piece.bytes - done, round_bytes - round.bytes);
      round.addresses.push_back(reinterpret_cast<MPI_Aint>(piece.data) +
                                static_cast<MPI_Aint>(done));
      round.lengths.push_back(static_cast<int>(length));
      round.bytes += length;
      done += length;
    }
  }

  /// From MPI_BOTTOM; or null, if the round has nothing.
  MPI_Datatype type_for(size_t round) const {
    MPI_Datatype type = MPI_DATATYPE_NULL;
    if (round >= rounds_.size()) return type;
    MPI_Type_create_hindexed(static_cast<int>(rounds_[round].lengths.size()),
                             rounds_[round].lengths.data(), rounds_[round].addresses.data(),
                             MPI_BYTE, &type);
    MPI_Type_commit(&type);
    return type;
  }

 private:
  struct Round {
    std::vector<MPI_Aint> addresses;
    std::vector<int> lengths;
    size_t bytes = 0;
  };
  std::vector<Round> rounds_;
};

/// One side of an all-to-all. MPI may read it until the collective has ended.
struct Side {
  std::vector<int> counts, displacements;
  std::vector<MPI_Datatype> types;

  Side(const std::vector<Lane>& lanes, size_t round) : displacements(lanes.size()) {
    for (const Lane& lane : lanes) {
      MPI_Datatype type = lane.type_for(round);
      counts.push_back(type != MPI_DATATYPE_NULL ? 1 : 0);
      types.push_back(type != MPI_DATATYPE_NULL ? type : MPI_BYTE);
    }
  }
  Side(const Side&) = delete;
  ~Side() {
    for (size_t i = 0; i < types.size(); ++i) {
      if (counts[i] > 0) MPI_Type_free(&types[i]);
    }
  }
};

class MpiWorld final : public World {
 public:
  explicit MpiWorld(MPI_Comm given) {
    MPI_Comm_dup(given, &world_);
    MPI_Comm_set_errhandler(world_, MPI_ERRORS_ARE_FATAL);
    MPI_Comm_rank(world_, &rank_);
    MPI_Comm_size(world_, &size_);
    int level = MPI_THREAD_SINGLE;
    MPI_Query_thread(&level);
    if (level >= MPI_THREAD_SERIALIZED) std::thread([this] { keep_moving(); }).detach();
    // Whoever finalises MPI, it first deletes the attributes of this communicator.
    int key = 0;
    const auto on_finalize = [](MPI_Comm, int, void* world, void*) {
      static_cast<MpiWorld*>(world)->agree(goodbye);
      return MPI_SUCCESS;
    };
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_finalize, &key, nullptr);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, this);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  bool agree(std::uint64_t number) override {
    std::uint64_t extremes[] = {number, ~number};
    const std::scoped_lock lock(mutex_);
    MPI_Allreduce(MPI_IN_PLACE, extremes, 2, MPI_UINT64_T, MPI_MAX, world_);
    if (extremes[0] == ~extremes[1]) return true;
    if (extremes[0] == goodbye)
      abort(number == goodbye ? "it is ending, while other ranks are still in a program"
                              : "another rank has ended");
    return false;
  }

  std::vector<std::string> all_gather(const std::string& own) override {
    const std::scoped_lock lock(mutex_);
    const int length = static_cast<int>(own.size());
    std::vector<int> lengths(size_);
    std::vector<int> starts(size_ + 1);
    MPI_Allgather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, world_);
    std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
    std::string joined(starts.back(), 0);
    MPI_Allgatherv(own.data(), length, MPI_CHAR, joined.data(), lengths.data(), starts.data(),
                   MPI_CHAR, world_);
    std::vector<std::string> all;
    for (int i = 0; i < size_; ++i) all.push_back(joined.substr(starts[i], lengths[i]));
    return all;
  }

  std::unique_ptr<Request> start(std::span<const Piece> pieces, bool in_background) override {
    const std::scoped_lock lock(mutex_);
    auto transfer = std::make_unique<Transfer>(*this);
    is_broadcast(pieces) ? start_broadcast(pieces, *transfer) : start_all_to_all(pieces, *transfer);
    if (in_background) {
      background_.push_back(&transfer->requests);
      wake_.notify_one();
    }
    return transfer;
  }

  void abort(const std::string& cause) override {
    std::fflush(nullptr);
    std::fprintf(stderr, "meshmul: rank %d ends the job: %s\n", rank_, cause.c_str());
    MPI_Abort(world_, 1);
  }

 private:
  struct Transfer final : Request {
    explicit Transfer(MpiWorld& world) : world(world) {}

    void wait() override {
      const std::scoped_lock lock(world.mutex_);
      world.background_.remove(&requests);
      MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE);
      sides.clear();
    }

    MpiWorld& world;
    Requests requests;
    std::list<Side> sides;
  };

  /// Whether one rank sends a whole array once to each of the others.
  bool is_broadcast(std::span<const Piece> pieces) const {
    std::vector<bool> is_reached(size_);
    for (const Piece& piece : pieces) {
      if (!piece.is_whole_array || is_reached[piece.receiver] || piece.sender != pieces[0].sender)
        return false;
      is_reached[piece.receiver] = true;
    }
    return std::ssize(pieces) == size_ - 1;
  }

  void start_broadcast(std::span<const Piece> pieces, Transfer& transfer) {
    const Piece& own = *std::find_if(pieces.begin(), pieces.end(), [&](const Piece& piece) {
      return piece.sender == rank_ || piece.receiver == rank_;
    });
    for (size_t done = 0; done < own.bytes; done += round_bytes) {
      MPI_Ibcast(static_cast<char*>(own.data) + done,
                 static_cast<int>(std::min(round_bytes, own.bytes - done)), MPI_BYTE, own.sender,
                 world_, &transfer.requests.emplace_back());
    }
  }

  void start_all_to_all(std::span<const Piece> pieces, Transfer& transfer) {
    std::vector<Lane> out(size_);
    std::vector<Lane> in(size_);
    std::map<std::pair<int, int>, size_t> totals;
    size_t most = 0;
    for (const Piece& piece : pieces) {
      if (piece.sender == rank_) out[piece.receiver].add(piece);
      if (piece.receiver == rank_) in[piece.sender].add(piece);
      most = std::max(most, totals[{piece.sender, piece.receiver}] += piece.bytes);
    }
    for (size_t round = 0; round * round_bytes < most; ++round) {
      const Side& sent = transfer.sides.emplace_back(out, round);
      const Side& received = transfer.sides.emplace_back(in, round);
      MPI_Ialltoallw(MPI_BOTTOM, sent.counts.data(), sent.displacements.data(), sent.types.data(),
                     MPI_BOTTOM, received.counts.data(), received.displacements.data(),
                     received.types.data(), world_, &transfer.requests.emplace_back());
    }
  }

  /// Most MPIs move data only inside their calls. This thread naps between them, since it may share
  /// its core with a product.
  [[noreturn]] void keep_moving() {
    for (std::unique_lock lock(mutex_);;) {
      wake_.wait(lock, [&] { return !background_.empty(); });
      background_.remove_if([](Requests* requests) {
        int is_done = 0;
        for (int i = 0; i < 16 && is_done == 0; ++i)
          MPI_Testall(static_cast<int>(requests->size()), requests->data(), &is_done,
                      MPI_STATUSES_IGNORE);
        return is_done != 0;
      });
      wake_.wait_for(lock, std::chrono::microseconds(300));
    }
  }

  MPI_Comm world_ = MPI_COMM_NULL;
  int rank_ = 0, size_ = 1;
  std::mutex mutex_;  // for every call of MPI
  std::condition_variable wake_;
  std::list<Requests*> background_;
};

struct Exit {
  World* world;
  pid_t process;
  bool finalizes;
};

void at_exit(int status, void* context) {
  const Exit& exit = *static_cast<Exit*>(context);
  int is_finalized = 0;
  MPI_Finalized(&is_finalized);
  if (getpid() != exit.process || is_finalized != 0) return;
  if (status != 0 && exit.world->size() > 1)
    exit.world->abort("it has failed, with status " + std::to_string(status));
  if (exit.finalizes) MPI_Finalize();
}

}  // namespace

World* meshmul_join_world(const std::int64_t* communicator) {
  int is_initialized = 0;
  int is_finalized = 0;
  int level = 0;
  MPI_Initialized(&is_initialized);
  MPI_Finalized(&is_finalized);
  if (is_finalized != 0) return nullptr;
  if (is_initialized == 0) MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level);
  auto* world =
      new MpiWorld(communicator != nullptr ? MPI_Comm_f2c(static_cast<MPI_Fint>(*communicator))
                                           : MPI_COMM_WORLD);
  on_exit(at_exit, new Exit{world, getpid(), is_initialized == 0});
  return world;
}

}  // namespace meshmul::mpi
