#pragma once

#include <string>

namespace meshmul::cli {

/// While it lives: a progress bar if stderr is a terminal, and a first Ctrl-C that only asks to
/// stop.
class Progress {
 public:
  Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  /// Returns false once the user has asked to stop.
  bool show(double share, const std::string& activity);
  /// Clears the bar, so that a line can be printed.
  void hide();
  static bool interrupted();

 private:
  bool on_terminal_;
  std::string shown_;
};

}  // namespace meshmul::cli
