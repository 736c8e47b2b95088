#pragma once

#include <gtest/gtest.h>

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

/// Whether it throws that type, with these words in the message.
template <class ErrorType, class Call>
testing::AssertionResult throws(const Call& call, const std::string& words) {
  const std::string message = message_of<ErrorType>(call);
  return testing::AssertionResult(message.find(words) != std::string::npos) << message;
}

}  // namespace meshmul::test
