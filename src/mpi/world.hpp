// All that the library asks of MPI. It is a plugin, so that only a program that asks for it loads
// it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace meshmul::mpi {

/// Bytes between two ranks. `data` is this rank's end, if it has one.
struct Piece {
  int sender, receiver;
  void* data;
  std::size_t bytes;
  bool is_whole_array;
};

class Request {
 public:
  virtual ~Request() = default;
  virtual void wait() = 0;
};

/// Every rank makes the same calls, in the same order. An error in MPI ends the job.
class World {
 public:
  virtual ~World() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// Whether every rank is here with the same number. If another has ended instead, so does the
  /// job.
  virtual bool agree(std::uint64_t number) = 0;
  virtual std::vector<std::string> all_gather(const std::string& own) = 0;
  /// Every rank lists all the pieces. With `in_background`, they move while this thread computes.
  virtual std::unique_ptr<Request> start(std::span<const Piece> pieces, bool in_background) = 0;
  /// Never returns.
  virtual void abort(const std::string& cause) = 0;
};

/// Starts MPI unless the program has. `communicator` is a Fortran handle, or null for all the
/// ranks. Gives null if MPI has been finalised. The world lasts as long as the program.
extern "C" [[gnu::visibility("default")]] World* meshmul_join_world(
    const std::int64_t* communicator);

}  // namespace meshmul::mpi
