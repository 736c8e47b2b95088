#pragma once

#include <string>

namespace meshmul::test {

/// The message of the error that `call` throws.
template <class ErrorType, class Call>
std::string message_of(const Call& call) {
  try {
    call();
  } catch (const ErrorType& error) {
    return error.what();
  }
  return "nothing was thrown";
}

}  // namespace meshmul::test
